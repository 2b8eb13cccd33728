"""Whether the site has all that one of its packages needs from it, with nothing that is yanked."""

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from ..artifacts import declared
from . import identity
from .catalogue import Catalogue, Entry, by_project

# A package, and the extra that is asked of it or else "".
_Request = tuple[str, str]


class LackingError(Exception):
    """Its argument is the requirement that the site can't meet."""


@dataclass(frozen=True)
class Need:
    name: str
    # As an installer takes it.
    text: str
    admits: Callable[[str], bool]
    is_pinned: bool
    extras: frozenset[str] = frozenset()


class Supply:
    """`records` has what the channel says of each conda package, by sha256."""

    def __init__(self, catalogue: Catalogue, records: Mapping[str, Any]) -> None:
        self._records = records
        best_first = sorted(catalogue.files, key=identity.preference, reverse=True)
        self._live = by_project((e for e in best_first if e.yanked is None), canonicalize_name)
        self._own = {
            (canonicalize_name(entry.name), entry.format)
            for entry in (*catalogue.files, *catalogue.withdrawn)
        }
        self._lacking: dict[_Request, str] = {}

    def candidates(self, name: str, *formats: str) -> list[Entry]:
        """What an installer may take by that name, in the order in which it would."""
        return [e for e in self._live.get(canonicalize_name(name), ()) if e.format in formats]

    def needs(self, entry: Entry, extra: str = "") -> Iterator[Need]:
        for text in self._records[entry.sha256]["depends"] if entry.format == "conda" else ():
            with suppress(ValueError):  # The channel's page is damaged, which --verify reports.
                yield _of_conda(text)
        for line in map(Requirement, entry.requires):
            if declared.applies(line, extra):
                yield _of_wheel(line)

    def from_elsewhere(self, entry: Entry, extra: str = "") -> set[str]:
        """What it needs of other indexes, directly or through other packages of the site.

        Raises:
            LackingError: it needs something of this site that is absent or yanked.
        """
        return self._gather(entry, extra, frozenset())[0]

    def _gather(
        self, entry: Entry, extra: str, seen: frozenset[_Request]
    ) -> tuple[set[str], frozenset[_Request]]:
        request, found = (entry.path, extra), set[str]()
        if request in self._lacking:
            raise LackingError(self._lacking[request])
        if request in seen:
            return found, seen
        seen |= {request}
        for need in self.needs(entry, extra):
            if not self._is_own(need, entry):
                # torch has no range, so that an installed one stays.
                found.add("torch" if need.name == "torch" else need.text)
                continue
            try:
                more, seen = self._meet(need, entry.format, seen)
            except LackingError as error:
                self._lacking[request] = str(error)
                raise
            found |= more
        return found, seen

    def _meet(
        self, need: Need, kind: str, seen: frozenset[_Request]
    ) -> tuple[set[str], frozenset[_Request]]:
        cause = LackingError(need.text)
        for candidate in self.candidates(need.name, kind):
            if need.admits(candidate.version):
                found, tried = set[str](), seen
                try:
                    for extra in ("", *need.extras):
                        more, tried = self._gather(candidate, extra, tried)
                        found |= more
                except LackingError as error:
                    cause = error
                else:
                    return found, tried
        raise cause

    def _is_own(self, need: Need, user: Entry) -> bool:
        """Also its backend or its base package, which may be a stranger's on another index."""
        name, users = canonicalize_name(need.name), canonicalize_name(user.name)
        related = name.startswith(f"{users}-") or users.startswith(f"{name}-")
        is_of_its_project = related and need.is_pinned and name not in ("torch", "pytorch")
        return is_of_its_project or (name, user.format) in self._own


def _of_wheel(line: Requirement) -> Need:
    if "extra" in str(line.marker):
        line.marker = None
    return Need(
        canonicalize_name(line.name),
        str(line),
        lambda version: line.specifier.contains(version, prereleases=True),
        any(spec.operator in ("==", "===") and "*" not in spec.version for spec in line.specifier),
        frozenset(line.extras),
    )


def _of_conda(text: str) -> Need:
    found = declared.from_conda(text)
    is_pinned = re.match(r"[\w.-]+( +(==)?|==?)\d[^*,|\s]*(\s|$)", text) is not None
    return Need(found.name, text, found.admits, is_pinned)
