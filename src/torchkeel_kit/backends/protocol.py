"""All that the kit asks of a backend."""

import enum
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from ..toolchains.compilers import Compilers


class Image(enum.Enum):
    """What the official manylinux image is to a backend."""

    ENOUGH = enum.auto()
    NEEDS_THE_TOOLCHAIN = enum.auto()
    UNUSABLE = enum.auto()


@dataclass(frozen=True)
class Runtime:
    """The vendor's runtime. A manifest records its name, major and library."""

    name: str
    major: int
    # The SONAME that torch must have loaded. None: the runtime is linked in.
    library: str | None
    # Where the toolchain has no copy of the library to link against, what a stand-in exports.
    functions: Sequence[str] = ()
    # Variables for the backend's CMake functions, which get them with `plan_` in front.
    variables: Mapping[str, str] = field(default_factory=dict)


class Backend(Protocol):
    name: str

    # The toolchain.

    image: Image

    def compilers(self, architecture: str) -> Compilers:
        """Those that build for CPUs of `architecture`. It installs them if need be."""

    # What code is compiled for.

    # Its GPU targets, and those that a build has unless it is told otherwise.
    targets: tuple[str, ...] = ()
    default_targets: tuple[str, ...] = ()
    # What a kernel of the catalogue can need.
    needs: Collection[str]
    # The suffix of a generated source, and whether each has flags of its own.
    unit_suffix: str = "cpp"
    flags_for_each_unit: bool = True

    def flags(
        self, needs: str, targets: Sequence[str], architecture: str
    ) -> tuple[str, ...] | None:
        """Those for code that needs `needs`, or None if nothing being built can run it."""

    # What a library is linked against.

    # Pinned headers that all of its libraries use, and runtimes whose code is linked into them.
    headers: tuple[str, ...] = ()
    static_runtimes: tuple[str, ...] = ()
    # Patterns of the vendor's libraries that torch brings, and so no wheel may.
    left_to_torch: tuple[str, ...] = ()

    def torch_libraries(self, shims: Mapping[str, Collection[str]]) -> dict[str, Collection[str]]:
        """Its own libraries of torch and their shims, given those of a CUDA build by SONAME."""

    def runtime(self, project: Path, reported: Sequence[str]) -> Runtime | None:
        """`reported` is what CMake learnt from the compiler: a name, a major and any SONAME."""
        if not reported:
            return None
        name, major, *shared = reported
        return Runtime(name, int(major), next(iter(shared), None))
