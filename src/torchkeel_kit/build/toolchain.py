"""The pinned compilers, installed from conda-forge into the cache at first use."""

import os
import platform
import shlex
from collections.abc import Sequence
from pathlib import Path

from .. import cache, conda, resources, toml_file
from ..errors import InputError
from ..progress import step

_HOST = "x86_64-conda-linux-gnu"


def pins() -> toml_file.Table:
    return toml_file.read(resources.PINS).table("toolchains")


def manylinux_tag() -> str:
    return f"{pins().string('manylinux')}_{platform.machine()}"


def install(name: str, specs: Sequence[str] = (), *, dependencies: bool = True) -> Path:
    """The folder that holds the pinned toolchain `name`, and `specs` beside it."""
    if (platform.system(), platform.machine()) != ("Linux", "x86_64"):
        raise InputError(
            f"the pinned toolchains are for Linux on x86_64, and this is {platform.system()} on "
            f"{platform.machine()}. Use `pip wheel .`, which takes the machine's own compiler."
        )
    if " " in str(cache.root()):
        raise InputError(
            f"conda-forge's compilers and build tools don't work under {cache.root()}, whose path "
            "has a space. Set KEEL_CACHE to a folder without one."
        )
    wanted = sorted({*pins().strings(name), *specs})

    def fill(prefix: Path) -> None:
        with step(f"installing the {name} toolchain"):
            conda.create(prefix, wanted, dependencies=dependencies)

    return cache.ensure(cache.root() / "toolchains" / f"{name}-{cache.key(*wanted)}", fill)


def compilers(backend: str) -> Path:
    return install(backend, pins().strings("cpu"))


def link_flags(backend: str) -> str:
    """Turns off the RPATH that conda-forge's gcc adds, by going back to gcc's built-in specs.

    Clearing it afterwards leaves a gap as long as the cache's path, so machines would differ.
    """
    (specs,) = compilers(backend).glob(f"lib/gcc/{_HOST}/*/builtin.specs")
    return f"-specs={specs} {os.environ.get('LDFLAGS', '')}".strip()


def environment(backend: str) -> dict[str, str]:
    """The variables under which CMake builds `backend` for the manylinux tag."""
    prefix = compilers(backend)
    libstdcxx = install("libstdcxx", dependencies=False) / "lib" / "libstdc++.so.6"
    variables = {
        "PATH": f"{prefix / 'bin'}{os.pathsep}{os.environ.get('PATH', os.defpath)}",
        "CC": shlex.quote(str(prefix / "bin" / f"{_HOST}-gcc")),
        "CXX": shlex.quote(str(prefix / "bin" / f"{_HOST}-g++")),
        "CMAKE_GENERATOR": "Ninja",
        "KEEL_LIBSTDCXX": str(libstdcxx),
    }
    if backend == "cuda":
        variables["CUDACXX"] = str(prefix / "bin" / "nvcc")
        variables["CUDAHOSTCXX"] = str(prefix / "bin" / f"{_HOST}-g++")
    return variables
