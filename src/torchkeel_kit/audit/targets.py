"""A torch that a package is judged beside: a recorded release, or the one in an environment."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from .. import releases
from ..artifacts import sonames
from ..artifacts.elf import Elf
from ..artifacts.model import Artifact, Binary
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
    architecture: str = releases.ARCHITECTURE

    @property
    def minor(self) -> str:
        return releases.minor_of(self.version)

    def is_of_another_build(self, soname: str) -> bool:
        """PyPI's torch is never for ROCm or XPU, and on aarch64 it was not always for CUDA."""
        if sonames.TORCH.match(soname) and sonames.DEVICES["cuda"].match(soname):
            return not (self.cuda or self.is_installed)
        return bool(sonames.OTHER_BUILD.match(soname))


def of_release(minor: str, architecture: str = releases.ARCHITECTURE) -> Target:
    """Of x86-64, where there are no facts for `architecture`."""
    if not releases.has(minor, architecture):
        architecture = releases.ARCHITECTURE
    release = releases.release(minor, architecture)

    def exported(soname: str, symbol: str) -> bool:
        return minor in exports.table(soname, architecture).minors_with(symbol)

    facts = release.version, release.libraries, exported, tuple(release.pythons), release.cuda
    return Target(*facts, architecture=architecture)


def known_for(artifact: Artifact) -> list[Target]:
    """Each known release, for the artifact's architecture."""
    named = artifact.architectures or {one.elf.architecture for one in artifact.libraries}
    architecture = min(named) if len(named) == 1 else releases.ARCHITECTURE
    return [of_release(minor, architecture) for minor in releases.minors()]
