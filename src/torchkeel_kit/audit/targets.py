"""A torch that a package is judged beside: a recorded release, or the one in an environment."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from .. import releases
from ..artifacts.elf import Elf
from ..artifacts.model import Binary
from ..releases import Provided, exports


@dataclass(frozen=True, eq=False)
class Target:
    version: str
    libraries: Mapping[str, Provided]
    # Whether the library of that SONAME exports the symbol.
    exports: Callable[[str, str], bool]
    # The Pythons that it may be used with, oldest first.
    pythons: tuple[str, ...]
    cuda: str | None
    # Where the machine is known: the file that the loader would find there for a library's need.
    on_disk: Callable[[Binary, str], Elf | None] | None = None
    # It is read from an environment, and need not be PyPI's build.
    is_installed: bool = False

    @property
    def minor(self) -> str:
        return releases.minor_of(self.version)


def of_release(minor: str) -> Target:
    release = releases.release(minor)

    def exported(soname: str, symbol: str) -> bool:
        return minor in exports.table(soname).minors_with(symbol)

    return Target(
        release.version, release.libraries, exported, tuple(release.pythons), release.cuda
    )
