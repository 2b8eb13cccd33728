"""An artifact as Python's import sees it: its modules, and which library a string stands for."""

import fnmatch
import functools
import posixpath
import re
from collections.abc import Callable, Collection, Iterable

from ...artifacts.layout import in_site_packages
from ...artifacts.model import Artifact, Binary

_NOT_THE_PRODUCT = {"test", "tests", "docs", "examples", "benchmarks", "setup", "conftest"}
_MOST_PATTERNS = 2000


class Package:
    def __init__(self, artifact: Artifact) -> None:
        self.artifact = artifact
        # By their dotted names: the paths of source files, and extension modules.
        self.modules: dict[str, str] = {}
        self.extensions: dict[str, list[Binary]] = {}
        for path in artifact.files:
            if path.endswith(".py") and (name := self._dotted(path.removesuffix(".py"))):
                self.modules[name.removesuffix(".__init__")] = path
        self._by_stem: dict[str, list[Binary]] = {}
        for library in artifact.libraries:
            self._by_stem.setdefault(library.stem, []).append(library)
            path = posixpath.join(posixpath.dirname(library.path), library.stem)
            if library.is_module and (name := self._dotted(path)):
                self.extensions.setdefault(name, []).append(library)
        self.tops = {name.partition(".")[0] for name in (*self.modules, *self.extensions)}
        self._patterns: dict[str, list[Binary]] = {}

    def _dotted(self, path: str) -> str | None:
        parts = (in_site_packages(self.artifact, path) or "").split("/")
        return ".".join(parts) if all(map(str.isidentifier, parts)) else None

    def has(self, module: str) -> bool:
        return module in self.modules or module in self.extensions

    def is_folder(self, module: str) -> bool:
        return self.modules.get(module, "").endswith("__init__.py")

    def read(self, module: str) -> bytes | None:
        read: Callable[[], bytes] | None = self.artifact.sources.get(self.modules[module])
        try:
            return read() if read else None
        except OSError:
            return None

    def entries(self) -> list[str]:
        """What its users import: the outermost packages that hold a library or bear its name."""

        def outermost(name: str) -> str | None:
            parts = name.split(".")
            prefixes = (".".join(parts[:end]) for end in range(1, len(parts) + 1))
            return next((prefix for prefix in prefixes if prefix in self.modules), None)

        found = {name for name in map(outermost, self.modules) if name}
        found = {name for name in found if name.partition(".")[0] not in _NOT_THE_PRODUCT}
        inside = (in_site_packages(self.artifact, lib.path) for lib in self.artifact.libraries)
        holders = {outermost(path.replace("/", ".")) for path in inside if path}
        named = self.artifact.name.replace("-", "_")
        chosen = {n for n in found if n in holders or n.replace(".", "_").lower() == named}
        return sorted(chosen or filter(self.is_folder, found))

    def named_by(self, texts: Iterable[str], caller: str) -> tuple[Binary, ...]:
        """The libraries that a path made from `texts`, in the module `caller`, may lead to."""
        names = sorted({posixpath.basename(text) for text in texts})
        # A name may be a file's, with or without `lib` and a suffix, or a module's.
        stems = [part for name in names for part in (name.split(".")[0], name.split(".")[-1])]
        found = [
            library
            for stem in filter(None, stems)
            for library in self._by_stem.get(stem, self._by_stem.get(f"lib{stem}", []))
        ]
        patterns = [name for name in names if "*" in name]
        telling = [name for name in patterns if re.sub(r"^lib|\.so|[*._-]", "", name)]
        for group in (telling, [name for name in patterns if name.startswith("*.so")]):
            found = found or [library for name in group for library in self._matching(name)]
        folder = posixpath.dirname(self.modules.get(caller, "")) + "/"
        near = {library.stem for library in found if library.path.startswith(folder)}
        kept = (lib for lib in found if lib.stem not in near or lib.path.startswith(folder))
        return tuple(dict.fromkeys(kept))

    def _matching(self, pattern: str) -> list[Binary]:
        if pattern not in self._patterns and len(self._patterns) < _MOST_PATTERNS:
            whole = pattern.lstrip(".").replace("[", "[[]") + "*"
            libraries = self.artifact.libraries
            self._patterns[pattern] = [b for b in libraries if fnmatch.fnmatchcase(b.name, whole)]
        return self._patterns.get(pattern, [])

    @functools.cached_property
    def _words(self) -> Collection[bytes]:
        stems = {stem.encode() for name in self._by_stem for stem in (name, name[3:])}
        found: set[bytes] = set()
        for module in self.modules:
            found |= stems.intersection(re.findall(rb"\w+", self.read(module) or b""))
        return found

    def mentions(self, library: Binary) -> bool:
        """Whether any of its Python files has the name of this library of its own."""
        names = (library.stem, library.stem.removeprefix("lib"))
        return any(name.encode() in self._words for name in names)
