"""How an artifact's libraries relate to each other, and how artifacts named together do."""

import bisect
import posixpath
import re
from collections.abc import Sequence
from functools import cache, cached_property

from ..releases.symbols import is_std, is_torch_cpp
from . import sonames
from .archives import RefusedError
from .model import Artifact, Binary

# Of a library and a sibling that must be loaded for it. The audit's work grows with these.
MOST_PAIRS = 500_000

# The part of a path in which builds of one library differ: `cuda128`, `torch210`, `core7`, `cpu`.
_VARIANT = re.compile(r"(?:cpu|cuda|cu|rocm|hip|xpu|torch|pt)?\d+(?:\.\d+)*|(?<=[_/-])cpu(?![a-z])")
_NAMED_VARIANT = re.compile(r"(?<![a-z])(?:cuda|cu|rocm|xpu|sm|torch|pt|cpython)[-_]?\d[\d.]*")
_TORCH_LABEL = re.compile(r"(?<![a-z])(?:(?:py)?torch|pt)[-_]?([12])[._]?(\d\d?)(?!\d)")
_SITE_PACKAGES = re.compile(r"(?:lib/python[\d.]+t?/)?site-packages/(.+)")


def in_site_packages(artifact: Artifact, path: str) -> str | None:
    """`path` from site-packages, or None if it is installed elsewhere."""
    if artifact.format != "conda":
        return None if re.match(r"[^/]+\.data/", path) else path
    found = _SITE_PACKAGES.fullmatch(path)
    return found[1] if found else None


def torch_label(binary: Binary) -> str | None:
    """The torch release that its path names, as `torch-2.10/` and `_pt210` do."""
    found = _TORCH_LABEL.search(binary.path)
    return f"{found[1]}.{found[2]}" if found else None


def search_folders(binary: Binary) -> list[str]:
    """The folders of its RPATH that are relative to itself, from the same root as its path."""
    origin = posixpath.dirname(binary.path) or "."
    found = (re.fullmatch(r"\$(?:ORIGIN|\{ORIGIN\})(/.*)?", p) for p in binary.elf.search_path)
    return [posixpath.normpath(origin + (match[1] or "")) for match in found if match]


def required(artifact: Artifact, others: Sequence[Artifact]) -> list[Artifact]:
    """Those of `others` that `artifact` depends on, directly or not. Each precedes its users."""
    found: list[Artifact] = []
    seen = {artifact}

    def visit(user: Artifact) -> None:
        for dependency in user.dependencies:
            named = [o for o in others if (o.name, o.format) == (dependency.name, user.format)]
            # A file of the wrong version is still the one that was meant: the installer objects.
            for other in ([o for o in named if dependency.admits(o.version)] or named)[:1]:
                if other not in seen:
                    seen.add(other)
                    visit(other)
                    found.append(other)

    visit(artifact)
    return found


class Layout:
    """The libraries of `artifact`, which may also use those of the artifacts it is `beside`."""

    def __init__(self, artifact: Artifact, beside: Sequence[Artifact] = ()) -> None:
        self.artifact = artifact
        self.owners = {lib: owner for owner in (artifact, *beside) for lib in owner.libraries}
        self._all = list(self.owners)
        self._by_path = {library.path: library for library in self._all}
        for owner in (artifact, *beside):
            # Installers make a text file of a wheel's link.
            for link, target in owner.links.items() if owner.format != "wheel" else ():
                if target in self._by_path:
                    self._by_path[link] = self._by_path[target]
        # Under None are all, and under a torch release those that are built for it.
        self._by_soname: dict[tuple[str, str | None], list[Binary]] = {}
        for library in sorted(self._all, key=lambda library: library.path):
            if library.elf.soname and library.name.startswith(library.elf.soname):
                for label in {None, torch_label(library)}:
                    self._by_soname.setdefault((library.elf.soname, label), []).append(library)
        self.sibling = cache(self._sibling)
        self.closure = cache(self._closure)
        self.reached = cache(self._reached)
        self.scope = cache(self._scope)
        self.needs_outside = cache(self._needs_outside)

    def check_size(self) -> None:
        pairs = 0
        for library in self.artifact.libraries:
            if (pairs := pairs + len(self.scope(library)) - 1) > MOST_PAIRS:
                raise RefusedError(
                    f"its libraries need each other, directly or not, past the limit of "
                    f"{MOST_PAIRS:,} pairs. Split it, or name its folders one by one"
                )

    @cached_property
    def exporters(self) -> dict[str, dict[Binary, int]]:
        """For each symbol that is imported here, the libraries that export it, with their ranks.

        A bundled libtorch must not make torch's symbols look like the artifact's own.
        """
        imported = {symbol.name for library in self._all for symbol in library.elf.imports}
        found: dict[str, dict[Binary, int]] = {name: {} for name in imported}
        for rank, library in enumerate(self._all):
            for name in () if sonames.TORCH.match(library.name) else imported & library.elf.exports:
                found[name][library] = rank
        return found

    def _sibling(self, user: Binary, needed: str) -> Binary | None:
        """The library here that `needed` stands for.

        Without an RPATH to it, it serves only if its SONAME matches and the package loads it first.
        No package does that with a copy that wheel repair renamed.
        """
        is_torchs = sonames.TORCH.match(needed)
        if is_torchs and not sonames.RENAMED.search(needed):
            return None  # torch's own copy is loaded already.
        if other := self.in_folders(search_folders(user), needed):
            return other if other is not user else None
        if is_torchs:
            return None
        # Of sorted paths, a neighbour shares the longest beginning with the user's.
        alike = self._by_soname.get((needed, torch_label(user)))
        named = alike or self._by_soname.get((needed, None), [])
        at = bisect.bisect_left(named, user.path, key=lambda other: other.path)
        around = [other for other in named[max(at - 1, 0) : at + 2] if other is not user]
        return max(
            around, key=lambda o: len(posixpath.commonprefix([o.path, user.path])), default=None
        )

    def in_folders(self, folders: Sequence[str], name: str) -> Binary | None:
        found = (self._by_path.get(posixpath.normpath(f"{folder}/{name}")) for folder in folders)
        return next(filter(None, found), None)

    def _reached(self, library: Binary) -> set[Binary]:
        """`library`, and those of its closure that the loader finds unaided, breadth first."""
        found = {library}
        queue: list[tuple[Binary, list[str]]] = [(library, [])]
        for user, inherited in queue:  # It grows as we go.
            own, passes_on = search_folders(user), user.elf.search_path_is_inherited
            folders = list(dict.fromkeys([*own, *inherited])) if passes_on else own
            for name in user.elf.needed:
                other = self.sibling(user, name)
                if other and other not in found and self.in_folders(folders, name):
                    found.add(other)
                    queue.append((other, folders if passes_on else inherited))
        return found

    def _closure(self, library: Binary) -> list[Binary]:
        """`library`, after the siblings that it needs, in an order in which they load."""
        found: list[Binary] = []
        seen = {library}
        stack = [(library, iter(library.elf.needed))]
        while stack:
            user, names = stack[-1]
            name = next(names, None)
            if name is None:
                found.append(stack.pop()[0])
            elif (other := self.sibling(user, name)) and other not in seen:
                seen.add(other)
                stack.append((other, iter(other.elf.needed)))
        return found

    def _needs_outside(self, user: Binary) -> list[str]:
        """The SONAMEs that it needs from elsewhere, but for what every host has."""
        return [n for n in user.elf.needed if not (sonames.is_system(n) or self.sibling(user, n))]

    def outside(self, library: Binary) -> list[str]:
        """The same, with those of the siblings that it needs."""
        return [name for user in self.closure(library) for name in self.needs_outside(user)]

    def wanted(self) -> set[str]:
        """What its libraries need that another package could supply, and that isn't torch's."""
        members = {member for library in self.artifact.libraries for member in self.scope(library)}
        needs = {name for member in members for name in self.needs_outside(member)}
        never = (sonames.TORCH, sonames.DRIVER, sonames.OTHER_BUILD, sonames.PYTHON)
        return {name for name in needs if not any(family.match(name) for family in never)}

    def _scope(self, library: Binary) -> list[Binary]:
        """`library`, after every sibling that must be loaded for it."""
        tops = (*self.lenders(library), library)
        return list(dict.fromkeys(other for top in tops for other in self.closure(top)))

    def lenders(self, library: Binary) -> list[Binary]:
        """Siblings that it doesn't name, yet takes symbols from. They must be loaded globally."""
        closure = self.closure(library)
        wanted = {s.name for s in library.elf.imports if s.library is None}
        # Templates of torch and of the standard library are in every library that used them.
        wanted = {name for name in wanted if not (is_torch_cpp(name) or is_std(name))}
        for other in closure:
            wanted -= wanted & other.elf.exports
        ranks = dict(next(iter(self.exporters[n].items())) for n in wanted if self.exporters[n])
        return sorted(ranks, key=ranks.__getitem__)

    def units(self) -> list[list[Binary]]:
        """What must load for the artifact to work: one library of each list.

        A list of several holds builds of one library for different runtimes, between which the
        package chooses when it runs. Libraries that only serve their siblings are left out.
        """
        libraries = self.artifact.libraries
        closures = cache(lambda library: set(self.closure(library)))
        served = {
            other
            for library in libraries
            for other in self.closure(library)
            if library not in closures(other)
        }
        families: dict[str, list[Binary]] = {}
        for library in libraries:
            if library not in served:
                families.setdefault(_VARIANT.sub("#", library.path), []).append(library)
        # Beside `k_cu12.so` and `k_cu13.so`, `k.so` is the default build.
        for pattern, family in [*families.items()]:
            plain = re.sub(r"[_-]#", "", pattern)
            if plain != pattern and plain in families and self._are_alternatives(family):
                family += families.pop(plain)
        units = []
        for family in families.values():
            units += [family] if self._are_alternatives(family) else [[one] for one in family]
        return units

    def _are_alternatives(self, family: list[Binary]) -> bool:
        """Whether they name different runtimes, or need different versions of one library."""
        if len({tuple(_NAMED_VARIANT.findall(library.path)) for library in family} - {()}) > 1:
            return True
        needs = {name for library in family for name in self.outside(library)}
        return len(family) > 1 and len({name.partition(".so")[0] for name in needs}) < len(needs)
