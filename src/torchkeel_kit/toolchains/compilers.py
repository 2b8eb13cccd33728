"""The two ways to a manylinux library: the pinned gcc, or a clang on that gcc's libraries."""

import os
import platform
import shlex
from dataclasses import dataclass
from pathlib import Path

from ..errors import InputError
from ..progress import say
from . import ARCHITECTURES, install, old_libstdcxx, pinned

# The toolchain that every other is added to.
_BASE = "cpu"


@dataclass(frozen=True)
class Compilers:
    prefix: Path
    # Those under which CMake builds for the manylinux tag.
    variables: dict[str, str]
    link_flags: str = ""
    # The C++ compiler, if it is the machine's own and not a pinned one.
    own: Path | None = None


def _triple(architecture: str) -> str:
    return f"{architecture}-conda-linux-gnu"


def _base(toolchain: str, architecture: str) -> str:
    """The toolchain with the gcc for `architecture`, if `toolchain` can be built for it here."""
    if architecture not in ARCHITECTURES:
        raise InputError(
            f"no compiler is pinned for {architecture}. Choose from: {', '.join(ARCHITECTURES)}."
        )
    if architecture == platform.machine() == "x86_64":
        return _BASE
    if architecture == "aarch64" and toolchain in (_BASE, "cuda"):
        return architecture
    remedy = "Build it on such a machine." if toolchain in (_BASE, "cuda") else "Build for x86_64."
    raise InputError(
        f"the {toolchain} backend can't be built for {architecture} on {platform.machine()}. "
        + remedy
    )


def gcc(toolchain: str, architecture: str) -> Compilers:
    base, triple = _base(toolchain, architecture), _triple(architecture)
    prefix = install(base if toolchain == _BASE else toolchain, pinned(base))
    libstdcxx = old_libstdcxx.find(architecture, f"{prefix / 'bin' / triple}-")
    variables = {
        "PATH": f"{prefix / 'bin'}{os.pathsep}{os.environ.get('PATH', os.defpath)}",
        "CC": shlex.quote(str(prefix / "bin" / f"{triple}-gcc")),
        "CXX": shlex.quote(str(prefix / "bin" / f"{triple}-g++")),
        "CMAKE_GENERATOR": "Ninja",
        "KEEL_LIBSTDCXX": str(libstdcxx),
    }
    # gcc's built-in specs lack the RPATH that conda-forge's add. Clearing that afterwards leaves a
    # gap as long as the cache's path, so machines would differ.
    (specs,) = prefix.glob(f"lib/gcc/{triple}/*/builtin.specs")
    return Compilers(prefix, variables, f"-specs={specs}")


@dataclass(frozen=True)
class Clang:
    """One that compiles all of a backend's code: from the vendor's install, or else pinned."""

    toolchain: str
    # Its name in the pinned toolchain.
    program: str
    # The variable that names an install, and the compiler's place in one.
    variable: str
    within: str

    def compilers(self, architecture: str, usual: Path | None) -> Compilers:
        """`usual` is where an install would be that the variable doesn't name."""
        own = self._installed(usual)
        _base(self.toolchain, architecture)
        base = gcc(_BASE if own else self.toolchain, architecture)
        prefix, triple = base.prefix, _triple(architecture)
        if own:
            say(f"using the compiler in {own}; set {self.variable} to nothing for the pinned one")
        program = own / self.within if own else prefix / "bin" / self.program
        # Whichever compiler it is, the pinned glibc and libstdc++ give the manylinux tag.
        command = [str(program), "--no-default-config", f"--target={triple}"]
        command += [f"--sysroot={prefix / triple / 'sysroot'}", f"--gcc-toolchain={prefix}"]
        variables = {**base.variables, "CXX": shlex.join(command), self.variable: str(own or "")}
        return Compilers(prefix, variables, own=program if own else None)

    def _installed(self, usual: Path | None) -> Path | None:
        """Setting the variable to nothing says to use no install."""
        if self.variable not in os.environ:
            return usual if usual and (usual / self.within).is_file() else None
        if not (named := os.environ[self.variable]):
            return None
        if not Path(named, self.within).is_file():
            raise InputError(
                f"{self.variable} is {named}, which has no {self.within}. Name the install's top "
                f"folder, or set {self.variable} to nothing to use the pinned compiler."
            )
        return Path(named).absolute()
