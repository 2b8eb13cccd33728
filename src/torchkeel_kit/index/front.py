"""The front page: for each project, how to install it and where each of its files works."""

from dataclasses import dataclass
from typing import NamedTuple

from packaging.version import Version

from .. import releases
from ..matrix.results import Status
from . import identity, installing
from .catalogue import Catalogue, Entry, Run, by_project
from .pages import render
from .supply import Supply

_NO_URL = "SITE_URL"


class _Mark(NamedTuple):
    """A kind of cell."""

    style: str
    word: str
    meaning: str


_MARKS = {
    "passed": _Mark("ran good", "passed", "run: installed beside this torch, and its tests passed"),
    "loaded": _Mark("ran partly", "loaded", "run: it loaded, but no test ran on its device"),
    "failed": _Mark("ran bad", "failed", "run: it failed, crashed or hung"),
    "yes": _Mark("audited good", "loads", "audited, not run: this torch has all that it needs"),
    "no": _Mark("audited bad", "no", "audited, not run: it can't load"),
    "other": _Mark("audited", "other", "audited, not run: it needs this torch built for its GPU"),
    "unknown": _Mark("audited", "?", "audited, not run: unknown"),
    "undeclared": _Mark(
        "audited", "\N{EN DASH}", "outside the range that it declares, or not examined"
    ),
}


@dataclass(frozen=True)
class _Project:
    name: str
    summary: str
    instructions: installing.Instructions
    # The grid's columns. Empty if it has nothing to do with torch.
    minors: list[str]
    entries: list[Entry]


def page(catalogue: Catalogue, supply: Supply) -> str:
    entries, projects = catalogue.files, []
    known = {*(m for e in entries for m in e.audit), *(r.release for e in entries for r in e.runs)}
    minors = sorted(filter(None, known), key=releases.order)
    site = by_project(sorted(entries, key=_age, reverse=True))
    for name, own in site.items():
        summary = next((entry.summary for entry in own if entry.summary), "")
        offer = installing.instructions(name, supply, catalogue.url or _NO_URL)
        beside_torch = any(entry.audit or any(run.release for run in entry.runs) for entry in own)
        projects.append(_Project(name, summary, offer, minors if beside_torch else [], own))
    return render(
        "front.html",
        title=catalogue.title,
        marks=_MARKS.values(),
        projects=projects,
        cell=_cell,
        placeholder="" if catalogue.url else _NO_URL,
    )


def _age(entry: Entry) -> tuple[Version, bool, bool]:
    return identity.age(entry), entry.format == "wheel", entry.format == "conda"


def _cell(entry: Entry, minor: str | None) -> tuple[_Mark, str]:
    """A run outranks the audit, and a failed run outranks any other."""
    runs = [run for run in entry.runs if run.release == minor]
    if not runs:
        kind, reason = entry.audit.get(minor or "", ("undeclared", ""))
        return _MARKS[kind], reason
    statuses = {run.status for run in runs}
    detail = "\n".join(map(_describe, runs))
    if any(status.is_fault for status in statuses):
        return _MARKS["failed"], detail
    if Status.PASSED in statuses:
        return _MARKS["passed"], detail
    return _MARKS["loaded" if statuses - {Status.HOST_LIBRARY_ABSENT} else "unknown"], detail


def _describe(run: Run) -> str:
    torch = f"torch {run.torch} from {run.source}, " if run.torch else ""
    tested = f", tests on {', '.join(run.devices)}" if run.devices else ""
    return f"{torch}Python {run.python}{tested}: {run.status.value}"
