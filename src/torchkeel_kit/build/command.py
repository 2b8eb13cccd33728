"""`keel build`."""

import argparse
import platform
import tempfile
from pathlib import Path

from .. import files, settings
from ..audit.command import check_built
from ..errors import InputError
from ..progress import step
from ..receipt import catalogue, model
from ..toml_file import suggest
from .conda_package import build_conda
from .container import build_in_container
from .job import Job
from .wheel import build_sdist, build_wheel

_FORMATS = {"wheel": build_wheel, "conda": build_conda, "sdist": build_sdist}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("project", nargs="?", type=Path, default=Path(), metavar="PROJECT")
    parser.add_argument(
        "--backend", action="append", help="may be repeated; default: the project's first"
    )
    parser.add_argument("--receipt", default="", help="a name or a file; default: full")
    parser.add_argument(
        "--format", action="append", choices=[*_FORMATS], help="may be repeated; default: wheel"
    )
    parser.add_argument(
        "--container", action="store_true", help="build wheels in the official manylinux image"
    )
    parser.add_argument("--out", type=Path, default=Path("dist"), help="default: dist")


def run(arguments: argparse.Namespace) -> int:
    project = settings.load(arguments.project)
    names = [_known(project, name) for name in arguments.backend or [*project.backends][:1]]
    receipt = _receipt(project, arguments.receipt)
    kinds = dict.fromkeys(arguments.format or ["wheel"])
    if arguments.container and "wheel" not in kinds:
        raise InputError("--container applies to wheels. Add --format wheel, or leave it out.")
    formats = {**_FORMATS, "wheel": build_in_container} if arguments.container else _FORMATS
    arguments.out.mkdir(parents=True, exist_ok=True)
    for job in (describe(project, name, receipt) for name in dict.fromkeys(names)):
        for kind in kinds:
            with (
                step(f"building the {kind} package for {job.name}"),
                tempfile.TemporaryDirectory(prefix="keel-") as scratch,
            ):
                built = formats[kind](job, Path(scratch))
                if kind != "sdist":
                    check_built(built, project.waive)
                for file in built:
                    print(files.copy(file, arguments.out / file.name), flush=True)
    return 0


def describe(project: settings.Settings, name: str, receipt: str = "") -> Job:
    """The build of one of the project's `[tool.keel.backends]`, for this machine's CPUs."""
    distribution = project.backends[name]
    return Job(
        source=distribution.project,
        root=project.root,
        backend=distribution.backend,
        architecture=platform.machine(),
        receipt=receipt,
        recipe=distribution.recipe,
        is_addition=name != next(iter(project.backends)),
    )


def _known(project: settings.Settings, name: str) -> str:
    if name not in project.backends:
        raise InputError(
            f"[tool.keel.backends] of {project.root} has no {name!r}. "
            + suggest(name, project.backends)
        )
    return name


def _receipt(project: settings.Settings, name: str) -> str:
    """Checks the receipt before anything slow starts, and makes its path hold in any folder."""
    if not name and not (project.root / catalogue.LOCATION).is_file():
        return ""
    receipt = model.load(name or model.DEFAULT, catalogue.of_project(project.root))
    return str(receipt.files[0]) if model.is_path(name) else receipt.name
