"""Calls a project's build backend, in a cached environment that has its requirements."""

import os
import sys
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Literal

import build
from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name
from uv import find_uv_bin

from .. import cache, index_config
from ..errors import InputError, KeelError
from ..progress import say
from ..provenance import Part, tools
from ..toolchains import exact
from . import process

# The date of every archive member. A commit's date would make the wheel that is built from an
# sdist differ from the one that is built from the checkout.
_EPOCH = "1577836800"


def reproducible() -> dict[str, str]:
    """The variables under which the same sources give the same bytes."""
    return {
        "SOURCE_DATE_EPOCH": os.environ.get("SOURCE_DATE_EPOCH") or _EPOCH,
        "SKBUILD_WHEEL_REPRODUCIBLE": "true",
    }


@contextmanager
def _errors(project: Path) -> Iterator[None]:
    try:
        yield
    except build.BuildBackendException as error:
        if isinstance(error.exception, KeelError):
            raise error.exception from error
        raise KeelError(f"{project} can't be built: {error}") from error
    except (build.BuildException, InvalidRequirement) as error:
        raise InputError(f"{project} can't be built: {error}") from error


def requirements(project: Path) -> list[str]:
    """Those of its build, but for the kit: the one that is running stands in for that."""
    with _errors(project):
        listed = build.ProjectBuilder(project).build_system_requires
        return sorted(
            r for r in listed if canonicalize_name(Requirement(r).name) != "torchkeel-kit"
        )


def call(
    project: Path,
    kind: Literal["wheel", "sdist", "editable"],
    out: Path,
    settings: Mapping[str, str] | None = None,
    variables: Mapping[str, str] | None = None,
) -> Path:
    def runner(
        cmd: Sequence[str], cwd: str | None = None, extra_environ: Mapping[str, str] | None = None
    ) -> None:
        together = {**reproducible(), **(variables or {}), **(extra_environ or {})}
        process.run(cmd, f"building {project}", together, cwd)

    python = environment(requirements(project)) / "bin" / "python"
    with _errors(project):
        return Path(build.ProjectBuilder(project, str(python), runner).build(kind, out, settings))


def install(python: Path, wanted: Collection[str]) -> None:
    if not wanted:
        return
    doing = f"installing {', '.join(wanted)}"
    remedy = "Check the network, and the package index that uv or pip is configured with."
    try:
        command = index_config.uv("pip", "install", "-q", "--python", python, "--", *wanted)
        process.run(command, doing, index_config.for_uv(), remedy=remedy)
    except KeelError:
        if not (pip := index_config.pip()):
            raise
        say("uv can't install them with pip's settings; asking pip")
        command = [*pip, "--python", python, "install", "-q", "--no-user", "--", *wanted]
        process.run(command, doing, index_config.for_pip(), remedy=remedy)


def environment(wanted: Collection[str]) -> Path:
    """A virtual environment with these packages. It is cached, so the next build is offline."""
    wanted = exact.narrowed("pip", wanted)

    def fill(folder: Path) -> None:
        create = [find_uv_bin(), "venv", "-q", "--no-project", "--python", sys.executable, folder]
        process.run(create, "creating the build's environment")
        install(folder / "bin" / "python", wanted)

    name = cache.key(sys.executable, sys.version, *wanted)
    return cache.ensure(cache.root() / "build-tools" / name, fill)


def tools_of(wanted: Collection[str]) -> list[Part]:
    return tools.of_builder(environment(wanted), wanted)
