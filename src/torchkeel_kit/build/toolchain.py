"""What `keel build` compiles a backend with, for those who run its compilers themselves."""

import platform
from pathlib import Path

from .. import backends, toolchains


def compilers(backend: str) -> Path:
    """The folder of its pinned toolchain, even on a machine that has the vendor's install."""
    return toolchains.install(backend, toolchains.pinned(backends.DEFAULT.name))


def environment(backend: str) -> dict[str, str]:
    """The variables under which CMake builds it for this machine's manylinux tag."""
    return backends.ALL[backend].compilers(platform.machine()).variables
