"""Builds one backend's conda package from its recipe, with a pinned conda-build."""

import json
import os
import platform
import re
import shutil
from collections.abc import Collection
from pathlib import Path

from .. import backends, cache, conda, index_config, provenance, toolchains
from ..errors import InputError
from ..provenance import source
from ..toolchains import host
from . import finish, frontend, process, staging, wheel
from .job import Job

# What a recipe's build needs in order to fetch headers. conda-build hides any that it doesn't list.
_OF_MIRRORS = re.compile(
    r"UV_\w*(INDEX|LINKS|HOST|HTTP)\w*|SSL_\w+|\w+_PROXY|KEEL_CONDA_CHANNEL", re.I
)
# These say where the compiler cache is, and how it is set up.
_OF_CCACHE = re.compile(r"S?CCACHE_\w+|XDG_(CACHE|CONFIG)_HOME")
_BOUNDS = re.compile(r" *[,|] *|[<>=!~]+ +")
_JOBS = "CMAKE_BUILD_PARALLEL_LEVEL"


def build_conda(job: Job, scratch: Path) -> list[Path]:
    built = run_recipe(job, scratch)
    path = backends.DEFAULT.compilers(job.architecture).variables["PATH"] if job.backend else None
    record = provenance.recorded(scratch / "record")
    origin = finish.Origin(record, source.of_project(job.root), job.architecture, path)
    return [finish.conda(package, origin, scratch) for package in built]


def _additions(job: Job, names: Collection[str]) -> str:
    """What is appended to the recipe: the variables that its script sees, and host-requires."""
    added: dict[str, object] = {"build": {"script_env": sorted(names)}}
    if job.backend and job.host_requires:
        # conda-build wants a space before a version, and none inside it.
        specs = [_BOUNDS.sub(lambda m: m[0].replace(" ", ""), s) for s in job.host_requires]
        specs = [re.sub(r"^\s*([\w.-]+)\s*", r"\1 ", spec).strip() for spec in specs]
        silent = host.run_requirements(job.host_requires, job.architecture)
        run = [spec for spec, own in zip(specs, job.host_requires, strict=True) if own in silent]
        added["requirements"] = {"host": specs, "run": run}
    return json.dumps(added)


def run_recipe(job: Job, scratch: Path) -> list[Path]:
    """conda-build's own packages, which are yet to be finished."""
    name, recipe = job.name, job.recipe or job.source / "recipe"
    if not (recipe / "meta.yaml").is_file():
        raise InputError(
            f"{recipe} has no meta.yaml. Name the folder of the conda recipe as `recipe` "
            f"in [tool.keel.backends.{name}]."
        )
    if job.backend and job.architecture != platform.machine():
        raise InputError(
            f"a conda package for {job.architecture} can't be built on {platform.machine()}. "
            "Build it on such a machine, or build a wheel."
        )
    tools = toolchains.install("conda-build")
    # Always the same folder, so that the compiler cache sees the same paths.
    work = cache.root() / "conda-build" / name
    told = {
        **wheel.kit_variables(job),
        **wheel.recording(scratch / "record"),
        "SKBUILD_BUILD_DIR": str(work / "build"),
        # conda-build chooses make where a recipe doesn't, and that would take a single core.
        _JOBS: os.environ.get(_JOBS) or str(len(os.sched_getaffinity(0))),
    }
    variables = {
        "PATH": f"{tools / 'bin'}{os.pathsep}{os.environ.get('PATH', os.defpath)}",
        "KEEL_CACHE": str(cache.root()),
        "KEEL_CONDA_CHANNEL": conda.channel(),
        **index_config.for_uv(),
        **told,
        **frontend.reproducible(),
    }
    # conda-build downloads into pkgs, and deletes there what another run is still unpacking.
    with cache.locked(work), cache.locked(tools / "pkgs"):
        shutil.rmtree(work, ignore_errors=True)
        try:
            top = staging.stage(job.root, recipe, work / "source")
            names = {*filter(_OF_MIRRORS.fullmatch, {*os.environ, *variables}), *told}
            names |= {*filter(_OF_CCACHE.fullmatch, os.environ)}
            (work / "more.yaml").write_text(_additions(job, names))
            command = [
                *(tools / "bin" / "conda-build", work / "source" / recipe.relative_to(top)),
                *("--croot", work / "root", "--no-build-id", "--output-folder", work / "out"),
                *("--override-channels", "--channel", conda.channel()),
                *("--append-file", work / "more.yaml", "--suppress-variables"),
                *("--package-format", "2", "--zstd-compression-level", "1"),
                # `keel matrix` tests the package, beside more torch releases than a recipe can.
                *("--no-test", "--no-anaconda-upload"),
            ]
            process.run(command, f"conda-build of {recipe}", variables, quiet=True)
            built = sorted(work.glob("out/*/*.conda"))
            (scratch / "unfinished").mkdir()
            return [Path(shutil.move(package, scratch / "unfinished")) for package in built]
        finally:
            shutil.rmtree(work, ignore_errors=True)
