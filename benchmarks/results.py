"""The benchmark's JSON. Reading it needs neither torch nor the machine that wrote it."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

OURS = "torchkeel"
# In the name of a model's peer that calls torch's kernels in another way than transformers does.
BARE = "bare"
# Version 1 has only `rows`, and no ceilings.
SCHEMA = 2
PARTS = ("rows", "sweeps", "models", "calls", "costs")

Record = dict[str, Any]
Report = dict[str, Any]


def _read(path: Path) -> Report:
    try:
        report = dict(json.loads(path.read_text()))
    except (OSError, ValueError, TypeError) as error:
        raise ValueError(f"{path} can't be read as JSON: {error}") from error
    if report.get("schema") not in range(1, SCHEMA + 1) or "hardware" not in report:
        raise ValueError(
            f"{path} is not a report of version {SCHEMA} or older. Write one with run.py --json."
        )
    return {"ceilings": {}, **{part: [] for part in PARTS}, **report}


def load(paths: Iterable[Path]) -> list[Report]:
    """One report for each machine and set of versions, in which a later file's rows win."""
    reports: dict[tuple[object, ...], Report] = {}
    for report in map(_read, paths):
        setting = tuple(report.get(key) for key in ("hardware", "path", "torch", "torchkeel"))
        earlier = reports.get(setting, report)
        reports[setting] = {
            **earlier,
            **report,
            "ceilings": earlier["ceilings"] | report["ceilings"],
            **{p: [*{r["id"]: r for r in earlier[p] + report[p]}.values()] for p in PARTS},
        }
    return [*reports.values()]


def sweeps(report: Report) -> dict[str, list[Record]]:
    """Each sweep's points, in order."""
    found: dict[str, list[Record]] = {record["sweep"]: [] for record in report["sweeps"]}
    for record in sorted(report["sweeps"], key=lambda record: record["value"]):
        found[record["sweep"]].append(record)
    return found


def versions(report: Report) -> str:
    names = {"torch": "torch", "cudnn": "cuDNN", "transformers": "transformers", OURS: OURS}
    listed = ", ".join(f"{name} {report[key]}" for key, name in names.items() if report.get(key))
    return f"{listed} on its {report['path']} path" + ", at tiny sizes" * report.get("tiny", False)


def rate(giga: float, unit: str) -> str:
    return f"{giga / 1000:,.1f} T{unit}/s" if giga >= 10_000 else f"{giga:,.0f} G{unit}/s"


def ceilings(report: Report) -> str:
    return ", ".join(
        f"copy {rate(value, 'B')}" if name == "copy" else f"{name} matmul {rate(value, 'FLOP')}"
        for name, value in report["ceilings"].items()
    )
