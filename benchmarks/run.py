"""Times the installed torchkeel beside torch's own ways of doing the same work.

python benchmarks/run.py [--device cpu|cuda] [--json FILE] [--chart FILE] [ROW_PREFIX...]
"""

import argparse
import dataclasses
import importlib.metadata
import json
import platform
import re
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import attention
import calls
import costs
import grouped
import linalg
import models
import real_models
import report
import results
import serving
import tables
import torch
from case import Case, Reading
from ceilings import Ceilings
from contest import decide
from targets import TARGETS

import torchkeel


def _sources(stretch: float) -> dict[str, tuple[Callable[..., Iterator[Case | Reading]], ...]]:
    """What makes each part's cases, given the device and whether they are to be tiny."""
    real = partial(real_models.cases, stretch=stretch)
    return {
        "rows": (grouped.cases, attention.cases, real, serving.cases, linalg.cases),
        "sweeps": (grouped.sweeps, attention.sweeps),
        "models": (models.cases,),
        "calls": (calls.cases,),
        "costs": (costs.readings,),
    }


def _hardware(device: str) -> str:
    if device != "cpu":
        return torch.get_device_module(device).get_device_name()
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return f"{model[1] if model else platform.machine()}, {torch.get_num_threads()} threads"


def _about(device: str) -> dict[str, object]:
    try:
        transformers = importlib.metadata.version("transformers")
    except importlib.metadata.PackageNotFoundError:
        transformers = None
    cudnn = torch.backends.cudnn.version() if device == "cuda" and torch.version.cuda else None
    return {
        "hardware": _hardware(device),
        "path": torch.ops.torchkeel._path(torch.empty(0, device=device)),
        "torch": torch.__version__,
        "torchkeel": torchkeel.__version__,
        "cudnn": cudnn and f"{cudnn // 10000}.{cudnn // 100 % 100}",
        "transformers": transformers,
        "python": platform.python_version(),
    }


def _measure(case: Case | Reading, ceilings: Ceilings, budget: float) -> results.Record:
    record = {"id": case.id, "work": case.work}
    torch.manual_seed(0)
    if isinstance(case, Reading):
        return record | {"value": case.take(), "unit": case.unit}
    contest = case.prepare()
    record |= decide(contest, ceilings.device, budget)
    if case.id in TARGETS:
        record["target"] = TARGETS[case.id]
    if contest.amount:
        record |= ceilings.place(contest.amount, record["seconds"][results.OURS])
    return record | (dataclasses.asdict(case.point) if case.point else {})


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", default=[""], help="only rows whose id starts so")
    parser.add_argument(
        "--part", action="append", choices=results.PARTS, help="only this part; may be repeated"
    )
    best = "cuda" if torch.cuda.is_available() else "cpu"
    parser.add_argument("--device", choices=["cpu", "cuda"], default=best)
    parser.add_argument("--seconds", type=float, default=1.0, help="for each rival in each row")
    parser.add_argument(
        "--stretch", type=float, default=1.0, help="multiply the lengths of rows F, R, S and M"
    )
    parser.add_argument("--tiny", action="store_true", help="shrink the work, to try the command")
    parser.add_argument("--json", type=Path, help="also write the figures to this file")
    report.add_chart_option(parser)
    return parser


def main() -> None:
    parser = _parser()
    arguments = parser.parse_args()
    device, tiny = arguments.device, arguments.tiny
    if device == "cuda" and not torch.cuda.is_available():
        parser.error(f"torch {torch.__version__} sees no GPU. Use --device cpu.")
    if not 0 < arguments.stretch <= 10:
        parser.error(f"--stretch is {arguments.stretch}, but must be above 0 and at most 10.")
    chosen = [
        (part, case)
        for part in results.PARTS
        if part in (arguments.part or results.PARTS)
        for source in _sources(arguments.stretch)[part]
        for case in source(device, tiny)
        if case.id.startswith(tuple(arguments.rows))
    ]
    if not chosen:
        parser.error(f"no {device} row starts with {' or '.join(arguments.rows)}")
    for path in filter(None, (arguments.json, arguments.chart)):
        path.parent.mkdir(parents=True, exist_ok=True)

    ceilings = Ceilings(device, tiny)
    figures: results.Report = {
        "schema": results.SCHEMA,
        **_about(device),
        "tiny": tiny,
        "ceilings": ceilings.measured,
        **{part: [] for part in results.PARTS},
        "failures": {},
    }
    print(f"{figures['hardware']}; {results.versions(figures)}")
    for part, case in chosen:
        started = time.perf_counter()
        try:
            record = _measure(case, ceilings, arguments.seconds)
        except (RuntimeError, ImportError) as error:
            figures["failures"][case.id] = str(error)
            print(f"{case.id} failed: {error}", file=sys.stderr, flush=True)
        else:
            if not figures[part]:
                print(f"\n{tables.head(part)}")
            figures[part].append(record | {"took": time.perf_counter() - started})
            print(tables.line(part, record), flush=True)
        if arguments.json:  # after each row, so that a run that is cut short leaves its figures
            arguments.json.write_text(json.dumps(figures, indent=2))
    if ceilings.measured:
        print(f"\nCeilings: {results.ceilings(figures)}")
    report.draw([figures], arguments.chart)
    if figures["failures"]:
        sys.exit(f"These rows failed: {', '.join(figures['failures'])}")


if __name__ == "__main__":
    main()
