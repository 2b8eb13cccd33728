"""The pinned tools, installed from conda-forge into the cache at first use."""

import platform
from collections.abc import Sequence
from pathlib import Path

from .. import cache, conda, resources, toml_file
from ..errors import InputError
from ..progress import step
from . import exact

# What the pinned compilers run on, and what they compile for.
ARCHITECTURES = ("x86_64", "aarch64")


def _pins() -> toml_file.Table:
    return toml_file.read(resources.PINS).table("toolchains")


def pinned(name: str) -> tuple[str, ...]:
    """The packages of the toolchain `name`."""
    return _pins().words(name)


def manylinux_tag(architecture: str) -> str:
    return f"{_pins().get('manylinux', str, '')}_{architecture}"


def glibc() -> str:
    """The oldest that a wheel runs on."""
    return ".".join(_pins().get("manylinux", str, "").split("_")[1:])


def install(name: str, specs: Sequence[str] = (), *, dependencies: bool = True) -> Path:
    """The folder that holds the pinned toolchain `name`, and `specs` beside it."""
    host = platform.system(), platform.machine()
    if host[0] != "Linux" or host[1] not in ARCHITECTURES:
        raise InputError(
            f"the pinned toolchains are for Linux on {' or '.join(ARCHITECTURES)}, and this is "
            f"{' on '.join(host)}. "
            "Use `pip wheel .`, which takes the machine's own compiler."
        )
    if " " in str(cache.root()):
        raise InputError(
            f"conda-forge's compilers and build tools don't work under {cache.root()}, whose path "
            "has a space. Set KEEL_CACHE to a folder without one."
        )
    wanted = exact.narrowed(name, {*pinned(name), *specs})

    def fill(prefix: Path) -> None:
        with step(f"installing the {name} toolchain"):
            conda.create(prefix, wanted, dependencies=dependencies)

    return cache.ensure(cache.root() / "toolchains" / f"{name}-{cache.key(*wanted)}", fill)
