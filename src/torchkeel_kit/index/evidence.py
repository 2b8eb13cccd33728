"""What `keel matrix` said of a folder's files, and the refusal of a build that failed."""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..errors import InputError, KeelError
from ..matrix import report
from ..matrix.results import Status
from ..terminal import plain
from . import selection
from .catalogue import Entry, Run

LARGEST_REPORT = 256 << 20


@dataclass
class Evidence:
    # Oldest report first, each with its file's sha256.
    runs: list[tuple[str, Run]] = field(default_factory=list)
    # By sha256, why a file counts as failed.
    faults: dict[str, str] = field(default_factory=dict)
    # What `ci/matrix` leaves unless it succeeds, since it may end without a report.
    markers: list[Path] = field(default_factory=list)


def read(folder: Path) -> Evidence:
    found = Evidence(markers=sorted(folder.glob("*.keel-failed")))
    for path in sorted(folder.glob("*.json"), key=lambda path: (path.stat().st_mtime_ns, path)):
        try:
            for digest, cell in _cells(path):
                status, run = Status(cell["status"]), _run(cell)
                if status not in (Status.SKIPPED, Status.SETUP_ERROR):
                    found.runs.append((digest, run))
                # An install that fails is a set-up error too.
                is_bad = status.is_fault or status is Status.SETUP_ERROR
                if is_bad and cell.get("in_declared_range", True):
                    beside = f" beside torch {run.release}" if run.release else ""
                    found.faults[digest] = f"{path} says {status.value}{beside}"
        except (ValueError, TypeError, KeyError, RecursionError) as error:
            raise InputError(
                plain(
                    f"{path} can't be read as a report of `keel matrix` ({error}). "
                    "Write it again with --report, or move it away."
                )
            ) from error
    return found


def _cells(path: Path) -> Iterator[tuple[str, Any]]:
    if path.stat().st_size > LARGEST_REPORT:
        raise ValueError(f"it is past the limit of {LARGEST_REPORT >> 20} MiB")
    stored = json.loads(path.read_bytes())
    for artifact in stored.get("artifacts", []) if isinstance(stored, dict) else []:
        if "cells" in artifact:
            if stored["schema"] != report.SCHEMA:
                raise ValueError(f"its format is version {stored['schema']}")
            yield from ((str(artifact["sha256"]), cell) for cell in artifact["cells"])


def _run(cell: dict[str, Any]) -> Run:
    if cell["release"] is not None and not re.fullmatch(r"\d+\.\d+", cell["release"], re.ASCII):
        raise ValueError(f"{cell['release']!r} is not a release")
    return Run(
        source=str(cell["source"]),
        **{key: cell[key] and str(cell[key]) for key in ("release", "torch", "python")},
        devices=[str(step["subject"]) for step in cell["steps"] if step["kind"] == "test"],
        absent_devices=list(map(str, cell["absent_devices"])),
        status=Status(cell["status"]),
    )


def refuse_failed(new: Sequence[Entry], evidence: Evidence, allowed: Iterable[str]) -> None:
    excused = {entry.path for word in allowed for entry in selection.named(word, new)}
    unfinished = [f"{marker} says that the matrix didn't succeed" for marker in evidence.markers]
    lines: list[str] = []
    options: dict[str, None] = {}
    for entry in new:
        reasons = [*entry.errors, *filter(None, [evidence.faults.get(entry.sha256)])] or unfinished
        if reasons and entry.path not in excused:
            lines += [plain(f"  {entry.file}: {reason}") for reason in reasons]
            options[plain(f"--allow-failed {entry.release}")] = None
    if lines:
        remedy = f"Correct that and run them again or, to publish anyway, add {' '.join(options)}."
        raise KeelError(
            "\n".join(["nothing was published, as the audit or the matrix failed:", *lines, remedy])
        )
