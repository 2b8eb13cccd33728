"""Times the installed torchkeel beside torch's own ways of doing the same work.

python benchmarks/run.py [--device cpu|cuda] [--json FILE] [ROW_PREFIX...]
"""

import argparse
import json
import platform
import re
from pathlib import Path
from typing import Any

import attention
import grouped
import linalg
import torch
from case import OURS, Case
from timing import race
from torch.utils._pytree import tree_leaves

import torchkeel


def _hardware(device: str) -> str:
    if device == "cuda":
        return torch.cuda.get_device_name()
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return f"{model[1] if model else platform.machine()}, {torch.get_num_threads()} threads"


def _check_agreement(case: Case, rivals: dict[str, Any]) -> None:
    """A time counts only for the right answer."""
    ours = tree_leaves(rivals[OURS]())
    for name, work in rivals.items():
        for found, expected in zip(ours, tree_leaves(work()), strict=True):
            error = torch.dist(found.float(), expected.float()) / expected.float().norm()
            if not error < 2e-2:
                raise SystemExit(f"{case.id}: torchkeel and {name} differ by {error:.1e}")


def _measure(case: Case, budget: float) -> dict[str, Any]:
    contest = case.prepare()
    _check_agreement(case, contest.rivals)
    seconds = race(contest.rivals, case.device, budget)
    peer = min((name for name in seconds if name != OURS), key=seconds.__getitem__)
    return {
        "id": case.id,
        "work": case.work,
        "seconds": seconds,
        "fastest_peer": peer,
        "ratio": seconds[peer] / seconds[OURS],
        "gflops": contest.flops / seconds[OURS] / 1e9,
        "gbytes_per_second": contest.bytes / seconds[OURS] / 1e9,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", default=[""], help="only rows whose id starts so")
    best = "cuda" if torch.cuda.is_available() else "cpu"
    parser.add_argument("--device", choices=["cpu", "cuda"], default=best)
    parser.add_argument("--seconds", type=float, default=1.0, help="for each rival in each row")
    parser.add_argument("--json", type=Path, help="also write the figures to this file")
    arguments = parser.parse_args()

    device = arguments.device
    chosen = [
        case
        for case in (*grouped.cases(), *attention.cases(), *linalg.cases())
        if case.device == device and case.id.startswith(tuple(arguments.rows))
    ]
    if not chosen:
        parser.error(f"no {device} row starts with {' or '.join(arguments.rows)}")
    about = {
        "hardware": _hardware(device),
        "path": torch.ops.torchkeel._path(torch.empty(0, device=device)),
        "torch": torch.__version__,
        "torchkeel": torchkeel.__version__,
    }
    print("; ".join(f"{key}: {value}" for key, value in about.items()), end="\n\n")
    print("| id | work | ms | GFLOP/s | GB/s | fastest peer | its ms | ratio |")
    print("|---|---|--:|--:|--:|---|--:|--:|")
    rows = []
    for case in chosen:
        rows.append(row := _measure(case, arguments.seconds))
        ours, peer = (row["seconds"][name] * 1000 for name in (OURS, row["fastest_peer"]))
        print(
            f"| {case.id} | {case.work} | {ours:.3g} | {row['gflops']:,.0f} "
            f"| {row['gbytes_per_second']:,.0f} | {row['fastest_peer']} | {peer:.3g} "
            f"| {row['ratio']:.2f} |",
            flush=True,
        )
    if arguments.json:
        arguments.json.write_text(json.dumps({"schema": 1, **about, "rows": rows}, indent=2))


if __name__ == "__main__":
    main()
