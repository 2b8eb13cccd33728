"""An artifact as the audit and the matrix see it."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any, Literal

from packaging.tags import Tag

from ..releases.symbols import is_python
from . import gpu, sonames, x86
from .declared import Dependency
from .elf import Elf

Format = Literal["wheel", "conda", "folder", "library"]
CONDA_TORCH = ("pytorch", "libtorch", "pytorch-cpu", "pytorch-gpu")


@dataclass(eq=False)
class Binary:
    """A library or a program."""

    # Where it is installed: from site-packages for a wheel, and from the prefix for conda.
    path: str
    elf: Elf
    gpu_targets: tuple[str, ...]
    code: x86.Code = field(default_factory=x86.Code)

    @property
    def name(self) -> str:
        return PurePosixPath(self.path).name

    @property
    def stem(self) -> str:
        return self.name.partition(".")[0]

    @property
    def is_module(self) -> bool:
        """Whether Python's `import` can load it."""
        return f"PyInit_{self.stem}" in self.elf.exports

    @property
    def uses_python(self) -> bool:
        return any(is_python(symbol.name) for symbol in self.elf.imports)

    @property
    def device(self) -> str:
        """The device that it has code for or links the runtime of, or else "cpu"."""
        for device, pattern in sonames.DEVICES.items():
            if any(map(pattern.match, self.elf.needed)):
                return device
        return next(filter(None, map(gpu.device, self.gpu_targets)), "cpu")


@dataclass(eq=False)
class Artifact:
    path: Path
    format: Format
    # None for a folder.
    sha256: str | None = None
    # Empty where there is no package metadata.
    name: str = ""
    version: str = ""
    dependencies: list[Dependency] = field(default_factory=list)
    files: set[str] = field(default_factory=set)
    # Each symbolic link, and the path that it leads to.
    links: dict[str, str] = field(default_factory=dict)
    binaries: list[Binary] = field(default_factory=list)
    scripts: list[str] = field(default_factory=list)
    # Each Python file, and a function that reads it.
    sources: dict[str, Callable[[], bytes]] = field(default_factory=dict)
    # Of an installed package: where each of its binaries is.
    places: dict[str, Path] = field(default_factory=dict)
    # What keeps installers from installing it rightly, and the invalid fields that they pass over.
    defects: list[str] = field(default_factory=list)
    ignored_fields: list[str] = field(default_factory=list)
    # It was not named by its path, but found in an environment or on an index.
    by_name: bool = False
    # Of wheels.
    core_metadata: bytes = b""
    tags: frozenset[Tag] = frozenset()
    requires_python: str = ""
    # Of conda packages.
    conda_index: dict[str, Any] = field(default_factory=dict)
    # Its `constrains`: ranges for packages that it doesn't bring in.
    constraints: list[Dependency] = field(default_factory=list)
    subdir: str = ""
    noarch_python: bool = False

    @property
    def label(self) -> str:
        return f"{self.name}=={self.version}" if self.by_name else str(self.path)

    @property
    def libraries(self) -> list[Binary]:
        return [binary for binary in self.binaries if binary.elf.is_library]

    @property
    def architectures(self) -> set[str]:
        """Those that its tags or its subdir name. Empty if it names none."""
        platforms = [tag.platform for tag in self.tags] or [self.subdir.replace("-64", "-x86_64")]
        found = (re.fullmatch(r"[a-z]*linux\d*(?:_\d+_\d+)?[_-](\w+)", p) for p in platforms)
        return {match[1] for match in found if match}

    def requirements_on(self, *names: str) -> list[Dependency]:
        return [dependency for dependency in self.dependencies if dependency.name in names]

    @property
    def torch_requirements(self) -> list[Dependency]:
        if self.format == "conda":
            lines = (*self.dependencies, *self.constraints)
            return [line for line in lines if line.name in CONDA_TORCH]
        return self.requirements_on("torch")
