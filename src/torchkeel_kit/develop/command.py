"""`keel develop`."""

import argparse
import json
import os
import shutil
import tempfile
from pathlib import Path

from auditwheel.tools import zip2dir

from .. import cache, index_config, resources, settings
from ..build import command, finish, frontend, process, wheel
from ..build.job import Job
from ..errors import InputError
from ..progress import say, step

_DATABASE = "compile_commands.json"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    command.add_choices(parser)
    parser.add_argument("--debug", action="store_true", help="with symbols, variables and lines")
    parser.add_argument(
        "--python", metavar="PYTHON", help="install into its environment; default: the active one"
    )


def _python(named: str | None) -> Path:
    if named:
        candidates = [Path(named, "bin", "python"), Path(shutil.which(named) or named)]
    else:
        active = filter(None, map(os.environ.get, ("VIRTUAL_ENV", "CONDA_PREFIX")))
        candidates = [Path(prefix, "bin", "python") for prefix in (*active, ".venv")]
    for path in filter(Path.is_file, candidates):
        return path.absolute()
    found = f"{named} is no Python" if named else "no environment is active"
    raise InputError(f"{found}. Activate the one that has torch, or name its Python with --python.")


def _with_rebuilds(editable: Path, orders: dict[str, object], site: Path, scratch: Path) -> Path:
    """Adds runtime/rebuild.py to the wheel."""
    zip2dir(editable, tree := scratch / "tree")
    # Its name sorts after scikit-build-core's, so that its finder is asked first.
    module = f"keel_rebuild_{editable.name.partition('-')[0]}"
    packages = sorted(path.name for path in site.iterdir() if path.is_dir())
    shutil.copyfile(resources.PACKAGE / "runtime" / "rebuild.py", tree / f"{module}.py")
    (tree / f"{module}.json").write_text(json.dumps(orders))
    (tree / f"{module}.pth").write_text(f"import {module}; {module}.watch({packages!a})\n")
    return finish.pack(tree, scratch / editable.name)


def _link_database(job: Job, folder: Path) -> None:
    link = job.root / _DATABASE
    if link.exists() and not link.is_symlink():
        say(f"leaving your own {link} as it is; this build's is in {folder}")
        return
    link.unlink(missing_ok=True)
    link.symlink_to((folder / _DATABASE).relative_to(job.root))


def _build(job: Job, debug: bool, scratch: Path) -> Path:
    if job.backend is None:
        return frontend.call(job.source, "editable", scratch)
    compilers = job.backend.compilers(job.architecture)
    how = wheel.configure(job, compilers)
    # A debugger looks for the sources where they were compiled.
    del how.variables["CCACHE_NOHASHDIR"], how.variables["PATH"]
    variables = {**how.variables, "PATH": compilers.variables["PATH"]}
    # Not in the cache: the install is of these files, and must outlast a pruning.
    folder = job.root / "build" / "develop" / f"{job.name}-{how.key}"
    site = folder / "site"
    told = {
        **how.settings,
        "build-dir": str(folder),
        "editable.rebuild-dir": str(site),
        "editable.rebuild": "false",
        "install.strip": "false",
        "cmake.define.CMAKE_EXPORT_COMPILE_COMMANDS": "ON",
        "cmake.define.KEEL_DEBUG": "ON" if debug else "OFF",
    }
    with cache.locked(folder):
        (folder.parent / ".gitignore").write_text("*\n")
        wheel.forget_settings(folder)
        editable = frontend.call(job.source, "editable", scratch / "raw", told, variables)
    _link_database(job, folder)
    # CMake runs again when a CMakeLists.txt changes, and must then find the same settings.
    own = {name: value for name, value in os.environ.items() if wheel.is_a_setting(name)}
    orders: dict[str, object] = {
        "project": str(job.root),
        "folder": str(folder),
        "site": str(site),
        "tools": str(compilers.prefix / "bin"),
        "variables": {**own, "KEEL_CACHE": str(cache.root()), **how.variables},
    }
    return _with_rebuilds(editable, orders, site, scratch)


def run(arguments: argparse.Namespace) -> int:
    project = settings.load(arguments.project)
    # A GPU's backend is of no use without the first.
    names = [*project.backends][:1] + (arguments.backend or [])
    jobs = command.chosen(project, names, arguments.receipt)
    python = _python(arguments.python)
    for job in jobs:
        with step(f"building {job.name}"), tempfile.TemporaryDirectory(prefix="keel-") as scratch:
            built = _build(job, arguments.debug, Path(scratch))
            options = ("--quiet", "--python", python, "--no-deps", "--reinstall", "--no-cache")
            installing = index_config.uv("pip", "install", *options, built)
            process.run(installing, f"installing into the environment of {python}")
            print(built.name.partition("-")[0], flush=True)
    return 0
