"""Follows a package's import into the packages that it imports, at any depth.

It fails there if it asks for a module or a name that is gone, or reaches a load or a check of
torch that fails. A failure that only some path reaches makes the verdict unknown.
"""

import functools
import posixpath
import re
import threading
from collections.abc import Iterator
from dataclasses import replace
from typing import Protocol

from ...artifacts import sonames
from ...artifacts.layout import Layout
from ...artifacts.model import Artifact
from ..importing.events import IMPORT, OTHER, Event, Foreign, Import, Load, Versions, When
from ..importing.package import Package
from ..importing.statements import Walk
from ..subject import Subject
from ..targets import Target
from ..verdicts import LOADS, Outcome, Verdict, fails, unknown, worst
from . import modules

_SONAME = re.compile(r"lib[\w+-]+\.so(\.\d+)*")


class Beside(Protocol):
    """The packages that are, or would be, installed with the one that is audited."""

    def holder(self, module: str, target: Target) -> Artifact | Verdict:
        """The package that `module` is looked for in, or else the verdict on importing it."""

    def has_library(self, soname: str) -> bool: ...

    def subject(self, artifact: Artifact) -> Subject:
        """Of one of these packages. It doesn't follow imports itself."""


class Reading:
    """What was read of dependencies, which many packages and threads may share."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self.walk = functools.cache(self._walk)
        self.layout = functools.cache(Layout)
        self.lacks_module = functools.cache(modules.lacks_module)
        self.names_in = functools.cache(modules.names_in)

    @staticmethod
    def _walk(artifact: Artifact, versions: Versions) -> Walk:
        return Walk(Package(artifact), versions)

    def verdict(self, beside: Beside, subject: Subject, target: Target) -> Verdict:
        with self._lock:
            return worst(_Following(self, beside, subject, target).verdicts())


class _Following:
    def __init__(self, reading: Reading, beside: Beside, root: Subject, target: Target) -> None:
        self._reading, self._beside, self._root, self._target = reading, beside, root, target
        self._own = reading.walk(root.artifact, root.versions).package
        self._seen: set[object] = set()
        # An event, the package whose code it is in, and the root's import that led there.
        self._pending: list[tuple[Event, Artifact, str]] = []

    def verdicts(self) -> Iterator[Verdict]:
        trace, root = self._root.code.of_import, self._root.artifact
        yield from (self._from_host(load, root) for load in trace.loads if self._reaches(load.when))
        self._pending += [(e, root, e.module) for e in trace.foreign if self._reaches(e.when)]
        for event, owner, first in self._pending:  # It grows as we go.
            verdict = self._of_event(event, owner, first)
            if verdict.loads:
                continue
            if owner is not root:
                label = f"{owner.name}=={owner.version}"
                reason = f"imports {first}, and {owner.name} {owner.version} {verdict.reason}"
                verdict = replace(verdict, reason=reason, dependency=label)
            yield verdict
            if verdict.outcome is Outcome.FAILS:
                return

    def _reaches(self, when: When) -> bool:
        """Whether it may run, and some failure of it would end the import."""
        return self._target.version in when.may and OTHER not in when.caught

    def _is_sure(self, when: When) -> bool:
        return self._target.version in when.sure

    def _add(self, events: list[Event], outer: When, owner: Artifact, first: str) -> None:
        for event in events:
            when = event.when.within(outer)
            if self._reaches(when):
                self._pending.append((replace(event, when=when), owner, first))

    def _is_new(self, when: When, *what: object) -> bool:
        key, count = (self._is_sure(when), when.caught, when.chosen, *what), len(self._seen)
        self._seen.add(key)
        return len(self._seen) > count

    def _of_event(self, event: Event, owner: Artifact, first: str) -> Verdict:
        if isinstance(event, Foreign):
            is_new = self._is_new(event.when, event.module, event.name)
            return self._of_import(event, owner, first) if is_new else LOADS
        if isinstance(event, Import):
            if self._is_new(event.when, owner, event.module):
                walk = self._reading.walk(owner, self._root.versions)
                self._add(walk.events[event.module], event.when, owner, first)
            return LOADS
        if isinstance(event, Load):
            return self._of_load(event, owner)
        if event.kind in event.when.caught:
            return LOADS
        return self._beside.subject(owner).of_refusal(event, self._target)

    def _of_import(self, event: Foreign, user: Artifact, first: str) -> Verdict:
        module, name = event.module, event.name
        whole = f"{module}.{name}" if name else module
        if self._own.has(whole) or self._own.has(module):
            return LOADS
        must_exist = self._is_sure(event.when) and IMPORT not in event.when.caught
        holder = self._beside.holder(whole, self._target)
        if isinstance(holder, Verdict):
            return holder if must_exist else LOADS
        if holder.name in (user.name, self._root.artifact.name):
            return LOADS
        walk = self._reading.walk(holder, self._root.versions)
        if self._is_new(event.when, whole if walk.package.has(whole) else module):
            self._add(walk.importing(whole), event.when, holder, first)
        if not must_exist or not self._lacks(walk.package, module, name):
            return LOADS
        what = f"{name} from {module}" if name else module
        return replace(
            fails(f"imports {what}, which {holder.name} {holder.version} lacks"),
            remedy=f"Use a release of {holder.name} that has it, and declare that range.",
            dependency=f"{holder.name}=={holder.version}",
        )

    def _lacks(self, package: Package, module: str, name: str | None) -> bool:
        if name is None:
            return self._reading.lacks_module(package, module)
        names = self._reading.names_in(package, module)
        is_defined = names is None or name in names or name.startswith("__")
        return not is_defined and self._reading.lacks_module(package, f"{module}.{name}")

    def _of_load(self, load: Load, owner: Artifact) -> Verdict:
        if not load.libraries:
            return self._from_host(load, owner)
        if not any(map(self._reading.layout(owner).outside, load.libraries)):
            return LOADS  # They need nothing but their siblings and what every host has.
        subject = self._beside.subject(owner)
        if not load.guarded:
            return subject.of_bare_load(load, self._target)
        own = subject.code.trace.loads
        if any(other.libraries == load.libraries and not other.guarded for other in own):
            return LOADS  # The handler is its user's, and so gives up the whole package.
        # Code that catches the failure often goes on to use the operators.
        whole = subject.verdict(self._target) if subject.stable is not None else LOADS
        if whole.loads is False and any(map(subject.links_torch, load.libraries)):
            return unknown(f"{whole.reason}, which its import may not survive")
        return LOADS

    def _from_host(self, load: Load, owner: Artifact) -> Verdict:
        """Of a load of a library that is not its package's."""
        if load.libraries or load.guarded:
            return LOADS
        named = sorted(filter(_SONAME.fullmatch, map(posixpath.basename, load.texts)))
        if not named or any(self._is_at_hand(name, owner) for name in named):
            return LOADS
        is_for_gpu = any(sonames.DRIVER.match(n) or sonames.is_vendors(n) for n in named)
        if is_for_gpu and not self._is_sure(load.when):
            return LOADS  # The GPU's presence settles the condition.
        return unknown(f"opens {named[0]}, which no package brings and the host may lack")

    def _is_at_hand(self, soname: str, owner: Artifact) -> bool:
        stem = soname.partition(".")[0]
        return (
            sonames.is_system(soname)
            or any(name.startswith(soname) for name in self._target.libraries)
            or any(library.name.startswith(stem) for library in owner.libraries)
            or self._beside.has_library(soname)
        )
