"""The matrix's results as a grid, as JSON and as JUnit XML."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from .. import releases, terminal
from ..artifacts.model import Artifact
from .results import Cell, Status

SCHEMA = 1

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
    return f"{cell.source} {torch}" + (f", Python {cell.python}" if cell.python else "")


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
        table.append([(name, ""), (label[2], ""), *(shown.get(m, ("-", "dim")) for m in minors)])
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


def write_junit(path: Path, artifacts: Sequence[Artifact], cells: Sequence[Cell]) -> None:
    """A suite for each artifact, and a case for each cell."""

    def add(parent: ElementTree.Element, tag: str, **fields: object) -> ElementTree.Element:
        texts = {name: terminal.plain(str(value)) for name, value in fields.items()}
        return ElementTree.SubElement(parent, tag, texts)

    root = ElementTree.Element("testsuites", name="keel matrix")
    for artifact, own in _by_artifact(artifacts, cells).items():
        tags = [_junit_tag(cell.status) for cell in own]
        counts = {"failures": "failure", "errors": "error", "skipped": "skipped"}
        totals = {name: tags.count(tag) for name, tag in counts.items()}
        suite = add(root, "testsuite", name=artifact.path.name, tests=len(own), **totals)
        properties = add(suite, "properties")
        add(properties, "property", name="schema", value=SCHEMA)
        add(properties, "property", name="sha256", value=artifact.sha256)
        for cell, tag in zip(own, tags, strict=True):
            seconds = f"{sum(step.seconds for step in cell.steps):.2f}"
            case = add(suite, "testcase", classname=artifact.name, name=_place(cell), time=seconds)
            if tag:
                add(case, tag, type=cell.status.value, message=cell.reason)
            log = "".join(f"{s.kind} {s.subject}: {s.status.value}\n{s.output}" for s in cell.steps)
            add(case, "system-out").text = terminal.plain(log, keep="\n\t")
    ElementTree.indent(root)
    ElementTree.ElementTree(root).write(path, encoding="utf-8", xml_declaration=True)


def _junit_tag(status: Status) -> str | None:
    if status in (Status.PASSED, Status.LOADS):
        return None
    return "failure" if status.is_fault else "error" if status is Status.SETUP_ERROR else "skipped"
