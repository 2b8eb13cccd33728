"""From the verdicts on a package's libraries to the verdict on the package.

A library is *needed* if the import surely loads it, and raises if it fails. A package that needs
none of its libraries that link torch still has no operators without them, so one of those must
load too: the first that the import tries or, if it tries none, those that its code names.
"""

import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from .. import releases
from ..artifacts.layout import torch_label
from ..artifacts.model import Binary
from .code import Code
from .importing.events import Load
from .targets import Target
from .verdicts import LOADS, Outcome, Verdict, best, fails, unknown, worst

# What torch's own guide calls a package's main extension.
_MAIN = re.compile(r"_C(?:_stable)?")
# Some libraries that the package's verdict rests on, and the verdict on them together.
Part = tuple[Sequence[Binary], Verdict]


@dataclass(frozen=True)
class Needs:
    code: Code
    # For each library that no sibling brings in, its alternatives and itself.
    units: Mapping[Binary, Sequence[Binary]]
    links_torch: Callable[[Binary], bool]
    is_stable: Callable[[Binary], bool]
    target: Target
    of_library: Callable[[Binary], Verdict]

    def parts(self) -> Iterator[Part]:
        version = self.target.version
        loads = [load for load in self.code.trace.loads if load.libraries]
        tried = [load for load in loads if version in load.when.may]
        bare = {load: self._is_needed(load) for load in tried if not load.guarded}
        for load in filter(bare.get, bare):
            yield load.libraries, self._of_load(load)
        if not any(self._is_of_torch(load) for load in filter(bare.get, bare)):
            yield from self._core(loads, tried)
        for load in bare:
            if not bare[load]:
                yield from self._doubt(load.libraries, self._of_load(load))
        unnamed = [x for x in self.code.trace.loads if x.is_unnamed and version in x.when.may]
        if unnamed:  # It may be any that no other load names.
            others = {library for load in loads for library in load.libraries}
            is_bare = not all(load.guarded for load in unnamed)
            rest = [b for b in self.units if b not in others and (is_bare or self.links_torch(b))]
            yield from self._doubt(rest, worst(self._by_unit(rest)))
        if not self.code.trace.complete:  # What went unread may load any that the code names.
            named = self._mentioned(self.units)
            yield from self._doubt(named, worst(self._by_unit(named)))

    def of_bare_load(self, load: Load) -> Verdict:
        """On an import that reaches this load, with no handler for its failure."""
        verdict = self._of_load(load)
        if self._is_needed(load):
            return verdict
        return worst(doubt for _, doubt in self._doubt(load.libraries, verdict))

    def _is_needed(self, load: Load) -> bool:
        """A condition ahead of a torch extension mostly asks whether the extension was built."""
        is_sure = self.target.version in load.when.sure
        return is_sure or (self._is_of_torch(load) and not load.when.chosen)

    def _is_of_torch(self, load: Load) -> bool:
        return any(map(self.links_torch, load.libraries))

    def _core(self, loads: list[Load], tried: list[Load]) -> Iterator[Part]:
        if attempts := [load for load in tried if self._is_of_torch(load)]:
            # A failure that is caught doesn't keep the next library of a loop from loading.
            verdicts = [self._of_load(load, enough=load.guarded) for load in attempts]
            first, is_main = verdicts[0], _MAIN.fullmatch(attempts[0].libraries[0].stem)
            if first.loads is False and best(verdicts).loads is not False and not is_main:
                first = unknown(f"{first.reason}, but it has other libraries to fall back on")
            yield attempts[0].libraries, first
            return
        if any(self.target.version in x.when.spared for x in loads if self._is_of_torch(x)):
            return
        linking = [library for library in self.units if self.links_torch(library)]
        if loads and not linking:
            return
        libraries = linking or [*self.units]
        if named := self._mentioned(libraries):
            yield named, self._one_of(named)
        else:  # Nothing says how they are used.
            libraries = libraries if loads else [*self.units]
            yield libraries, worst(self._by_unit(libraries))

    def _mentioned(self, libraries: Collection[Binary]) -> list[Binary]:
        """Those that the code names, with their alternatives."""
        firsts = {self.units[library][0] for library in libraries if self.code.mentions(library)}
        return [library for library in libraries if self.units[library][0] in firsts]

    def _doubt(self, libraries: Sequence[Binary], verdict: Verdict) -> Iterator[Part]:
        """A library for a GPU is loaded on a condition that the GPU's presence settles."""
        if verdict.outcome in (Outcome.UNKNOWN, Outcome.FAILS) and not verdict.awaits_driver:
            yield libraries, unknown(f"{verdict.reason}, if the import gets that far")

    def _of_load(self, load: Load, *, enough: bool = False) -> Verdict:
        if load.each:
            verdicts = self._by_unit(load.libraries, load.by_version)
            return best(verdicts) if enough else worst(verdicts)
        return self._one_of(load.libraries, load.by_version)

    def _one_of(self, libraries: Iterable[Binary], by_version: bool = False) -> Verdict:
        """The package takes one of these, or some, and its source doesn't say which."""
        verdicts = list(self._by_unit(libraries, by_version))
        top = best(verdicts)
        if top.loads:
            verdicts = [
                v for v in verdicts if v.outcome is not Outcome.OTHER_BUILD and not v.awaits_driver
            ]
        bottom = worst(verdicts)
        if bottom.loads is False and top.loads is not False:
            return unknown(f"{bottom.reason}, if that is a library that it uses")
        return top if top.loads is False else bottom

    def _by_unit(self, libraries: Iterable[Binary], by_version: bool = False) -> Iterator[Verdict]:
        groups: dict[object, list[Binary]] = {}
        for library in libraries:
            unit = self.units.get(library)
            key = unit[0] if unit else (library.name if torch_label(library) else library)
            groups.setdefault(key, []).append(library)
        return (self._of_alternatives(group, by_version) for group in groups.values())

    def _of_alternatives(self, group: list[Binary], by_version: bool) -> Verdict:
        minor = self.target.minor
        labels = {label for library in group if (label := torch_label(library))}
        if labels and (by_version or len(labels) > 1):
            suiting = [library for library in group if torch_label(library) in (minor, None)]
            if not suiting:
                builds = sorted(labels, key=releases.order)
                span = f"{builds[0]} to {builds[-1]}" if builds[2:] else " and ".join(builds)
                reason = f"has builds for torch {span}, and none for this release"
                stable = [library for library in group if self.is_stable(library)]
                may_serve = stable and self._best(stable).loads is not False
                return unknown(reason) if may_serve else fails(reason)
            group = suiting
        return self._best(group)

    def _best(self, group: list[Binary]) -> Verdict:
        verdicts = {library: self.of_library(library) for library in group}
        top = best(verdicts.values())
        if top.loads:
            return LOADS
        path = next(library.path for library in group if verdicts[library] is top)
        others = f", and its {len(group) - 1} alternatives do no better" if group[1:] else ""
        return replace(top, reason=f"{top.reason} ({path}{others})")
