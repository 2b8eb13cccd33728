"""Builds one backend's conda package from its recipe, with a pinned conda-build."""

import os
import shutil
from pathlib import Path

from .. import cache, conda
from ..errors import InputError
from . import backend, process, staging, toolchain, wheel
from .job import Job


def build_conda(job: Job) -> list[Path]:
    name, recipe = job.backend.name, job.backend.recipe
    if not (recipe / "meta.yaml").is_file():
        raise InputError(
            f"{recipe} has no meta.yaml. Name the folder of the conda recipe as `recipe` "
            f"in [tool.keel.backends.{name}]."
        )
    tools = toolchain.install("conda-build")
    variables = {
        "PATH": f"{tools / 'bin'}{os.pathsep}{os.environ.get('PATH', os.defpath)}",
        "KEEL_CACHE": str(cache.root()),
        "KEEL_CONDA_CHANNEL": conda.channel(),
        **wheel.kit_variables(job.receipt),
        **backend.reproducible(),
    }
    # Always the same folder, so that the compiler cache sees the same paths.
    work = cache.root() / "conda-build" / name
    with cache.locked(work):
        shutil.rmtree(work, ignore_errors=True)
        try:
            top = staging.stage(job.project.root, recipe, work / "source")
            command = [
                *(tools / "bin" / "conda-build", work / "source" / recipe.relative_to(top)),
                *("--croot", work / "root", "--no-build-id", "--output-folder", work / "out"),
                *("--override-channels", "--channel", conda.channel()),
                *("--package-format", "2", "--zstd-compression-level", "12"),
                # `keel matrix` tests the package, beside more torch releases than a recipe can.
                *("--no-test", "--no-anaconda-upload"),
            ]
            process.run(command, f"conda-build of {recipe}", variables, quiet=True)
            built = sorted(work.glob("out/*/*.conda"))
            return [Path(shutil.move(package, job.scratch)) for package in built]
        finally:
            shutil.rmtree(work, ignore_errors=True)
