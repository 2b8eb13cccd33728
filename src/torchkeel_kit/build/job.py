"""What one build is of. Each format has a function of a Job and an empty scratch folder, which
returns the files that it built."""

from dataclasses import dataclass
from pathlib import Path

from ..backends import Backend
from ..settings import PURE
from ..toolchains import host


@dataclass(frozen=True)
class Job:
    # The folder that Python's build backend runs in, and the project's top folder.
    source: Path
    root: Path
    # None for a distribution that compiles nothing.
    backend: Backend | None
    # That of the CPUs that it is for, as in `uname -m`.
    architecture: str
    # A receipt's name or absolute path. Empty for a project without receipts.
    receipt: str = ""
    # The folder of its conda recipe.
    recipe: Path | None = None
    # Whether it works only beside another distribution, as a GPU backend does.
    is_addition: bool = False
    # None lets CMake find the machine's own libraries.
    host_requires: tuple[str, ...] | None = None
    # Whether it starts afresh, with no build folder and no compiler cache.
    clean: bool = False

    @property
    def host(self) -> Path | None:
        """The environment of its host-requires, which is installed if need be."""
        wanted = self.host_requires if self.backend else None
        return None if wanted is None else host.install(wanted, self.architecture)

    @property
    def name(self) -> str:
        """Its key in `[tool.keel.backends]`."""
        return self.backend.name if self.backend else PURE
