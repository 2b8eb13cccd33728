"""`keel build`."""

import argparse
import platform
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from .. import settings, toolchains
from ..audit.command import check_built
from ..errors import InputError
from ..progress import step
from ..receipt import catalogue, model
from ..toml_file import suggest
from . import likeness, outputs
from .conda_package import build_conda
from .container import build_in_container
from .job import Job
from .wheel import build_sdist, build_wheel

_FORMATS = {"wheel": build_wheel, "conda": build_conda, "sdist": build_sdist}


def add_choices(parser: argparse.ArgumentParser) -> None:
    """Those that say what to build."""
    parser.add_argument("project", nargs="?", type=Path, default=Path(), metavar="PROJECT")
    parser.add_argument(
        "--backend", action="append", help="may be repeated; default: the project's first"
    )
    parser.add_argument("--receipt", default="", help="a name or a file; default: full")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_choices(parser)
    parser.add_argument(
        "--format", action="append", choices=[*_FORMATS], help="may be repeated; default: wheel"
    )
    parser.add_argument(
        "--container", action="store_true", help="build wheels in the official manylinux image"
    )
    parser.add_argument("--arch", choices=toolchains.ARCHITECTURES, default=platform.machine())
    parser.add_argument("--clean", action="store_true", help="compile everything afresh")
    likeness.add_argument(parser)
    parser.add_argument("--out", type=Path, default=Path("dist"), help="default: dist")


def run(arguments: argparse.Namespace) -> int:
    project = settings.load(arguments.project)
    jobs = chosen(project, arguments.backend, arguments.receipt)
    kinds = dict.fromkeys(arguments.format or ["wheel"])
    if arguments.container and "wheel" not in kinds:
        raise InputError("--container applies to wheels. Add --format wheel, or leave it out.")
    formats = {**_FORMATS, "wheel": build_in_container} if arguments.container else _FORMATS
    if arguments.like and (len(jobs) > 1 or [*kinds] != ["wheel"] or arguments.container):
        raise InputError(
            "--like builds one wheel with the pinned toolchain. Name one --backend, and leave "
            "--format and --container out."
        )
    with likeness.tools_of(arguments.like):
        for job in (replace(j, architecture=arguments.arch, clean=arguments.clean) for j in jobs):
            _ = job.host  # A name that is wrong stops the build before anything is written.
            arguments.out.mkdir(parents=True, exist_ok=True)
            for kind in kinds:
                with (
                    step(f"building the {kind} package for {job.name}"),
                    tempfile.TemporaryDirectory(prefix="keel-") as scratch,
                ):
                    built = formats[kind](job, Path(scratch))
                    if kind != "sdist":
                        check_built(built, project.waive)
                    likeness.compare(arguments.like, built)
                    outputs.keep(built, arguments.out)
    return 0


def chosen(project: settings.Settings, names: Sequence[str] | None, receipt: str) -> list[Job]:
    """The builds that `--backend` and `--receipt` ask for."""
    known = [_known(project, name) for name in names or [*project.backends][:1]]
    checked = _receipt(project, receipt)
    return [describe(project, name, checked) for name in dict.fromkeys(known)]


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
        host_requires=project.host_requires,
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
