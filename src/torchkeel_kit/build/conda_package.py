"""Builds one backend's conda package from its recipe, with a pinned conda-build."""

import json
import os
import re
import shutil
from pathlib import Path

from .. import cache, conda, index_config, toolchains
from ..errors import InputError
from . import frontend, process, staging, wheel
from .job import Job

# What a recipe's build needs in order to fetch headers. conda-build hides any that it doesn't list.
_OF_MIRRORS = re.compile(
    r"UV_\w*(INDEX|LINKS|HOST|HTTP)\w*|SSL_\w+|\w+_PROXY|KEEL_CONDA_CHANNEL", re.I
)


def build_conda(job: Job, scratch: Path) -> list[Path]:
    name, recipe = job.name, job.recipe or job.source / "recipe"
    if not (recipe / "meta.yaml").is_file():
        raise InputError(
            f"{recipe} has no meta.yaml. Name the folder of the conda recipe as `recipe` "
            f"in [tool.keel.backends.{name}]."
        )
    tools = toolchains.install("conda-build")
    variables = {
        "PATH": f"{tools / 'bin'}{os.pathsep}{os.environ.get('PATH', os.defpath)}",
        "KEEL_CACHE": str(cache.root()),
        "KEEL_CONDA_CHANNEL": conda.channel(),
        **index_config.for_uv(),
        **wheel.kit_variables(job.receipt),
        **frontend.reproducible(),
    }
    # Always the same folder, so that the compiler cache sees the same paths.
    work = cache.root() / "conda-build" / name
    with cache.locked(work):
        shutil.rmtree(work, ignore_errors=True)
        try:
            top = staging.stage(job.root, recipe, work / "source")
            names = sorted(filter(_OF_MIRRORS.fullmatch, {*os.environ, *variables}))
            (work / "more.yaml").write_text(json.dumps({"build": {"script_env": names}}))
            command = [
                *(tools / "bin" / "conda-build", work / "source" / recipe.relative_to(top)),
                *("--croot", work / "root", "--no-build-id", "--output-folder", work / "out"),
                *("--override-channels", "--channel", conda.channel()),
                *("--append-file", work / "more.yaml", "--suppress-variables"),
                *("--package-format", "2", "--zstd-compression-level", "12"),
                # `keel matrix` tests the package, beside more torch releases than a recipe can.
                *("--no-test", "--no-anaconda-upload"),
            ]
            process.run(command, f"conda-build of {recipe}", variables, quiet=True)
            built = sorted(work.glob("out/*/*.conda"))
            return [Path(shutil.move(package, scratch)) for package in built]
        finally:
            shutil.rmtree(work, ignore_errors=True)
