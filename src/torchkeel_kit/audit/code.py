"""What the Python code of a package, and of its dependencies, does about their libraries."""

import functools
from collections.abc import Sequence

from ..artifacts.layout import Layout
from ..artifacts.model import Artifact, Binary
from .importing import statements
from .importing.events import Trace, Versions
from .importing.package import Package


class Code:
    """Each part is read when it is first asked for."""

    def __init__(self, layout: Layout, readable: Sequence[Artifact], versions: Versions) -> None:
        """`readable` has those whose Python code counts. Without it, each library counts."""
        self._layout, self._versions = layout, versions
        self._packages = {a: Package(a) for a in readable if a.sources}
        self._trace = functools.cache(self._trace_of)
        self.mentions = functools.cache(self._mentions)

    def _trace_of(self, artifact: Artifact) -> Trace:
        package = self._packages.get(artifact)
        return statements.trace(package, self._versions) if package else Trace()

    @property
    def trace(self) -> Trace:
        """Of the package itself."""
        return self.of_import if self._layout.artifact.libraries else Trace()

    @property
    def of_import(self) -> Trace:
        """The same, even if it has no library."""
        return self._trace(self._layout.artifact)

    def entries(self) -> list[str]:
        """The modules that its users import."""
        package = self._packages.get(self._layout.artifact)
        return package.entries() if package else []

    def _mentions(self, library: Binary) -> bool:
        package = self._packages.get(self._layout.owners[library])
        return bool(package and package.mentions(library))

    @functools.cached_property
    def _preloaded(self) -> set[Binary]:
        """The libraries that an import names, and those that the loader finds for them."""
        loads = [load for artifact in self._packages for load in self._trace(artifact).loads]
        found = {library for load in loads for library in load.libraries}
        return found.union(*map(self._layout.reached, found))

    @functools.cached_property
    def _strangers(self) -> list[frozenset[str]]:
        """For each load of a library that is not the loading package's, the strings in its path."""
        traces = map(self._trace, self._packages)
        return [load.texts for trace in traces for load in trace.loads if not load.libraries]

    def may_open(self, soname: str) -> bool:
        """Whether an import opens a library of another package, which could be this one."""
        stem = soname.partition(".")[0].removeprefix("lib")
        return any(
            any(stem in text for text in texts) or not any(".so" in text for text in texts)
            for texts in self._strangers
        )

    def preloads(self, library: Binary) -> bool | None:
        """Whether something loads it ahead of a library that has no path to it."""
        if library in self._preloaded or self.mentions(library):
            return True
        if self.may_open(library.name) or not self.trace.complete:
            return None
        return False

    @property
    def loads_anything(self) -> bool:
        return bool(self.trace.loads)
