"""Other people's libraries, which a project names in `host-requires`."""

import re
import shutil
from collections.abc import Sequence
from pathlib import Path

from .. import cache, conda
from ..conda import installed
from ..errors import InputError
from ..progress import step
from . import exact, glibc

# A name, and perhaps a version and a build. A channel or an address would bypass the user's own.
SPEC = re.compile(r"\s*\w[\w.-]*([ <>=!~][\w .*,|<>=!~+-]*)?")
SPEC_FORM = 'Name a package of conda-forge, as in "zstd" or "zstd >=1.5".'


def install(specs: Sequence[str], architecture: str) -> Path:
    """The folder that holds them and their dependencies, in builds that suit the manylinux tag."""
    wanted = exact.narrowed("host", map(str.strip, specs))

    def fill(prefix: Path) -> None:
        if not wanted:
            return
        try:
            with step(f"installing {', '.join(specs)}"):
                conda.create(prefix, wanted, glibc=glibc(), architecture=architecture)
        except conda.UnsolvableError as error:
            raise InputError(
                f"host-requires can't be met from {conda.channel()} for {architecture} and "
                f"glibc {glibc()}: {str(error).rstrip('.')}. Correct that name or version."
            ) from error
        for package in installed.packages(prefix):
            others = shutil.ignore_patterns("recipe", "test", "tests")
            shutil.copytree(package.info, installed.kept_info(prefix, package.name), ignore=others)

    return cache.ensure(
        cache.root() / "libraries" / cache.key(glibc(), architecture, *wanted), fill
    )


def run_requirements(specs: Sequence[str], architecture: str) -> list[str]:
    """Those that have a shared library, and don't tell conda-build to depend on it."""
    silent = {
        package.name
        for package in installed.packages(install(specs, architecture))
        if not (package.info / "run_exports.json").exists()
        and any(re.fullmatch(r"lib/[^/]+\.so[\d.]*", name) for name in package.files)
    }
    return [spec for spec in specs if exact.name_of(spec) in silent]
