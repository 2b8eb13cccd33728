"""The matrix's results as a grid, as JSON and as JUnit XML."""

from collections.abc import Sequence
from io import BytesIO
from typing import Any

import junitparser

from .. import releases, terminal
from ..artifacts.model import Artifact
from .results import Cell, Status

SCHEMA = 1

_junit: Any = junitparser  # Few of its functions have annotations.
_SHOWN = {
    Status.PASSED: ("passed", "green"),
    Status.LOADS: ("loads", "green"),
    Status.DEVICE_ABSENT: ("loads; device absent", "yellow"),
    Status.HOST_LIBRARY_ABSENT: ("host library absent", "yellow"),
    Status.SKIPPED: ("skipped", "dim"),
    Status.SETUP_ERROR: ("NOT SET UP", "bold magenta"),
    Status.FAILED: ("FAILED", "bold red"),
    Status.CRASHED: ("CRASHED", "bold red"),
    Status.TIMEOUT: ("TIMED OUT", "bold red"),
}
_NO_TORCH = "no torch"
_OUTPUT_LINES = 25


def _by_artifact(
    artifacts: Sequence[Artifact], cells: Sequence[Cell]
) -> dict[Artifact, list[Cell]]:
    ordered = sorted(cells, key=lambda cell: releases.order(cell.minor or "9999"))
    return {artifact: [c for c in ordered if c.artifact is artifact] for artifact in artifacts}


def _place(cell: Cell) -> str:
    torch = f"torch {cell.torch or cell.minor}" if cell.minor else _NO_TORCH
    more = [cell.python and f"Python {cell.python}", cell.emulated and f"{cell.emulated} emulated"]
    return ", ".join([f"{cell.source} {torch}", *filter(None, more)])


def _severity(cell: Cell) -> tuple[bool, int]:
    return cell.status is not Status.SKIPPED, list(Status).index(cell.status)


def show(artifacts: Sequence[Artifact], cells: Sequence[Cell]) -> None:
    rows = _by_artifact(artifacts, cells)
    outputs = set()
    for artifact, own in rows.items():
        terminal.line((artifact.path.name, "bold"), (f"  sha256 {artifact.sha256}", "dim"))
        for cell in own:
            notes = [cell.reason, None if cell.in_declared_range else "outside the declared range"]
            because = "; ".join(filter(None, notes))
            terminal.line(f"  {_place(cell)}: ", _SHOWN[cell.status], because and f" ({because})")
            for step in cell.steps:
                if step.status.is_fault and step.kind != "load" and step not in outputs:
                    outputs.add(step)
                    for text in step.output.splitlines()[-_OUTPUT_LINES:]:
                        terminal.line(("    | ", "dim"), text.expandtabs())
    terminal.line()
    minors = sorted(
        {cell.minor for cell in cells}, key=lambda minor: releases.order(minor or "9999")
    )
    labels = [(a.name, a.version, own[0].source) for a, own in rows.items()]
    table = []
    for (artifact, own), label in zip(rows.items(), labels, strict=True):
        name = artifact.path.name if labels.count(label) > 1 else f"{label[0]} {label[1]}"
        # Two patches of one release share a column, which shows the worse.
        shown = {cell.minor: _SHOWN[cell.status] for cell in sorted(own, key=_severity)}
        source = label[2] + ", emulated" * any(cell.emulated for cell in own)
        table.append([(name, ""), (source, ""), *(shown.get(m, ("-", "dim")) for m in minors)])
    terminal.grid(["artifact", "torch from", *(minor or _NO_TORCH for minor in minors)], table)


def as_json(artifacts: Sequence[Artifact], cells: Sequence[Cell]) -> dict[str, Any]:
    return {
        "schema": SCHEMA,
        "artifacts": [
            {"file": str(artifact.path), "sha256": artifact.sha256, "cells": [*map(_cell, own)]}
            for artifact, own in _by_artifact(artifacts, cells).items()
        ],
    }


def _cell(cell: Cell) -> dict[str, Any]:
    return {
        "source": cell.source,
        "release": cell.minor,
        "torch": cell.torch,
        "python": cell.python,
        "status": cell.status.value,
        "reason": cell.reason,
        "in_declared_range": cell.in_declared_range,
        "emulated": cell.emulated,
        "absent_devices": cell.absent_devices,
        "steps": [
            {
                "kind": step.kind,
                "subject": step.subject,
                "status": step.status.value,
                "counts": step.counts,
                "reason": step.reason,
                "seconds": round(step.seconds, 2),
                "output": step.output,
            }
            for step in cell.steps
        ],
    }


def as_junit(artifacts: Sequence[Artifact], cells: Sequence[Cell]) -> str:
    """A suite for each artifact, and a case for each cell."""
    root = _junit.JUnitXml("keel matrix")
    for artifact, own in _by_artifact(artifacts, cells).items():
        suite = _junit.TestSuite(terminal.plain(artifact.path.name))
        suite.add_property("schema", str(SCHEMA))
        suite.add_property("sha256", artifact.sha256)
        suite.add_testcases([_case(cell) for cell in own])
        root.add_testsuite(suite)
    written = BytesIO()
    root.write(written, pretty=True)
    return written.getvalue().decode()


def _case(cell: Cell) -> Any:
    status, seconds = cell.status, round(sum(step.seconds for step in cell.steps), 2)
    case = _junit.TestCase(*map(terminal.plain, (_place(cell), cell.artifact.name)), seconds)
    if status not in (Status.PASSED, Status.LOADS):
        other = _junit.Error if status is Status.SETUP_ERROR else _junit.Skipped
        result = _junit.Failure if status.is_fault else other
        case.result = [result(terminal.plain(cell.reason or ""), status.value)]
    log = "".join(f"{s.kind} {s.subject}: {s.status.value}\n{s.output}" for s in cell.steps)
    case.system_out = terminal.plain(log, keep="\n\t")
    return case
