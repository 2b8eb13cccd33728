"""`keel port`."""

import argparse
import dataclasses
import platform
import tempfile
from collections.abc import Sequence
from pathlib import Path

from .. import reports, toolchains
from ..audit.command import check_built
from ..build import finish, likeness, outputs
from ..errors import InputError, KeelError
from ..progress import say, step
from ..terminal import plain
from ..toolchains import host
from . import cautions, origin, packages, source, testing
from .compiler import Compiler
from .obstacles import Obstacle, distinct
from .preparation import Preparation, Prepared
from .recipes import Recipe
from .toolchain import BACKENDS

SCHEMA = 1


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "source", metavar="SOURCE", help="a folder, an sdist, NAME, NAME==VERSION or a recipe"
    )
    parser.add_argument(
        "--backend",
        action="append",
        choices=[*BACKENDS, "all"],
        help="may be repeated; default: cuda if this machine has a GPU or the package needs one",
    )
    parser.add_argument(
        "--format",
        action="append",
        choices=["wheel", "conda"],
        help="may be repeated; default: wheel",
    )
    parser.add_argument("--arch", choices=toolchains.ARCHITECTURES, default=platform.machine())
    parser.add_argument("--out", type=Path, default=Path("dist"), help="default: dist")
    parser.add_argument(
        "--build-requires",
        action="append",
        default=[],
        metavar="REQUIREMENT",
        help="a Python package that setup.py imports but doesn't declare",
    )
    parser.add_argument(
        "--host-requires",
        action="append",
        default=[],
        metavar="PACKAGE",
        help="a library of conda-forge that its C++ needs",
    )
    likeness.add_argument(parser)
    parser.add_argument(
        "--test",
        action="store_true",
        help="then run it, and its recipe's tests, beside the oldest and newest torch",
    )
    parser.add_argument("--check", action="store_true", help="only list what stands in the way")
    parser.add_argument("--json", action="store_true", help="print that list as JSON")
    parser.add_argument("--verbose", action="store_true", help="show the compilers' own errors")


def _package(
    recipe: Recipe,
    prepared: Prepared,
    libraries: dict[str, Path],
    made: finish.Origin,
    kinds: Sequence[str],
    scratch: Path,
) -> list[Path]:
    raw = packages.wheel(prepared.declared.wheel, libraries, prepared.tools, scratch)
    built = [finish.wheel(raw, made, scratch)] if "wheel" in kinds else []
    if "conda" in kinds:
        with step("building the conda package"):
            unfinished = packages.conda(raw, prepared.tools, recipe.conda_names, scratch)
            built += [finish.conda(package, made, scratch) for package in unfinished]
    return built


@dataclasses.dataclass
class _Report:
    """What `--check --json` prints."""

    source: str
    backends: list[str] = dataclasses.field(default_factory=list)
    obstacles: list[Obstacle] = dataclasses.field(default_factory=list)
    warnings: list[Obstacle] = dataclasses.field(default_factory=list)


def _port(
    found: source.Source,
    backend: str | None,
    arguments: argparse.Namespace,
    scratch: Path,
    report: _Report,
) -> None:
    hosted = (*found.recipe.host_requires, *arguments.host_requires)
    start = Preparation(found, arguments.arch, arguments.build_requires, hosted, scratch)
    prepared = start.for_backend(backend) if backend else start.for_this_machine()
    report.backends.append(prepared.tools.backend.name)
    for caution in cautions.find(prepared.declared, prepared.tools.has_cuda):
        if not any(edit.file.endswith(caution.file) for edit in found.recipe.edits):
            say(plain(f"warning: {caution}"))
            report.warnings = distinct([*report.warnings, caution])
    compiler = Compiler(prepared.top, prepared.tools, scratch, arguments.check, arguments.verbose)
    with step(f"{'checking' if arguments.check else 'compiling'} for {report.backends[-1]}"):
        libraries = compiler.build(prepared.declared.extensions)
    report.obstacles = distinct([*report.obstacles, *compiler.found])
    if report.obstacles or arguments.check:
        return
    made = origin.of(found, prepared, compiler)
    built = _package(
        found.recipe, prepared, libraries, made, arguments.format or ["wheel"], scratch
    )
    check_built(built, found.recipe.waive, "a recipe's top table")
    likeness.compare(arguments.like, built)
    kept = outputs.keep(built, arguments.out)
    if arguments.test:
        testing.run(kept, found.recipe, prepared.top)


def run(arguments: argparse.Namespace) -> int:
    if arguments.json and not arguments.check:
        raise InputError("--json is the format of --check. Add that, or leave --json out.")
    for spec in arguments.host_requires:
        if not host.SPEC.fullmatch(spec):
            raise InputError(f"--host-requires can't be {spec!r}. {host.SPEC_FORM}")
    found = source.find(arguments.source)
    report = _Report(found.name)
    if not arguments.check:
        arguments.out.mkdir(parents=True, exist_ok=True)
    every = found.recipe.backends or BACKENDS
    named = [
        one for name in arguments.backend or () for one in (every if name == "all" else [name])
    ]
    for backend in dict.fromkeys(named or [None]):
        with (
            likeness.tools_of(arguments.like),
            tempfile.TemporaryDirectory(prefix="keel-") as scratch,
        ):
            _port(found, backend, arguments, Path(scratch).resolve(), report)
    listed = "\n".join(plain(str(obstacle)) for obstacle in report.obstacles)
    checked = " and ".join(report.backends)
    if arguments.json:
        print(reports.as_json({"schema": SCHEMA, **dataclasses.asdict(report)}), end="")
    elif arguments.check:
        print(listed or plain(f"Nothing stands in the way of porting {found.name} for {checked}."))
    elif listed:
        raise KeelError(f"{found.name} can't be ported as it is:\n{listed}")
    return int(bool(listed))
