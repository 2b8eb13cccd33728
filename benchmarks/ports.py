"""Times ports beside ordinary builds of the same sources, with this Python's torch.

    python benchmarks/ports.py [--json FILE]

It builds each package both ways, which takes minutes. Two builds of one package can't share a
process, so they take turns in processes of their own.
"""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch
from timing import wall_clock

PACKAGES = ("torch-scatter==2.1.2", "torchsort==0.1.10")
TURNS = 5


def _works() -> dict[str, Callable[[], object]]:
    """A name that starts with `call` is of a tiny input, where all the time is overhead."""
    import torch_scatter
    from torchsort import isotonic_cpu

    torch.manual_seed(0)
    ops = torch.ops.torch_scatter
    rows, index = torch.randn(100_000, 32), torch.randint(5000, (100_000,))
    ordered, pointers = index.sort().values, torch.arange(0, 100_001, 20)
    few, places, ends = torch.randn(4), torch.tensor([0, 0, 1, 1]), torch.tensor([0, 2, 4])
    scores, row, learnt = torch.randn(100, 2000), torch.randn(1, 4), few.clone().requires_grad_()
    return {
        "scatter_max": lambda: torch_scatter.scatter_max(rows, index, 0),
        "segment_sum_coo": lambda: torch_scatter.segment_sum_coo(rows, ordered),
        "segment_max_csr": lambda: torch_scatter.segment_max_csr(rows, pointers),
        "isotonic_l2": lambda: isotonic_cpu.isotonic_l2(scores),
        "call of a function, isotonic_l2": lambda: isotonic_cpu.isotonic_l2(row),
        "call of an operator, cuda_version": ops.cuda_version,
        "call of an operator, gather_csr": lambda: ops.gather_csr(few[:2], ends, None),
        "call of an operator, scatter_max": lambda: ops.scatter_max(few, places, 0, None, 2),
        "call that records, scatter_max": lambda: ops.scatter_max(learnt, places, 0, None, 2),
    }


def _measure() -> dict[str, float]:
    return {
        name: min(wall_clock(work, "cpu", 20, 200 if name.startswith("call") else 1))
        for name, work in _works().items()
    }


def _build(package: str, folder: Path) -> None:
    from torchkeel_kit.port import source

    command = [sys.executable, "-m", "torchkeel_kit", "port", package, "--backend", "cpu"]
    wheel = subprocess.check_output([*command, "--out", folder], text=True).strip()
    shutil.unpack_archive(wheel, folder / "port", "zip")
    top = source.find(package).unpack(folder / package)
    # Neither is to find a CUDA compiler.
    variables = {**os.environ, "PATH": f"{Path(sys.executable).parent}:{os.defpath}"}
    command = [sys.executable, "setup.py", "-q", "build", "--build-lib", folder / "ordinary"]
    subprocess.run(command, cwd=top, env=variables, stdout=sys.stderr, check=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", type=Path)
    parser.add_argument("--builds", type=Path, help="a folder that keeps them for the next run")
    parser.add_argument("--measure", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.measure:
        print(json.dumps(_measure()))
        return
    times: dict[str, list[dict[str, float]]] = {"ordinary": [], "port": []}
    with tempfile.TemporaryDirectory() as scratch:
        folder = (arguments.builds or Path(scratch)).absolute()
        for package in (one for one in PACKAGES if not (folder / one).exists()):
            _build(package, folder)
        for kind in [*times] * TURNS:
            variables = {**os.environ, "PYTHONPATH": str(folder / kind)}
            command = [sys.executable, __file__, "--measure"]
            times[kind].append(json.loads(subprocess.check_output(command, env=variables)))
    found = {
        name: {kind: statistics.median(t[name] for t in times[kind]) * 1e6 for kind in times}
        for name in times["port"][0]
    }
    print("| work | ordinary, µs | port, µs | difference |\n|---|--:|--:|--:|")
    for name, row in found.items():
        ordinary, port = row.values()
        more = (
            f"{port - ordinary:+.1f} µs"
            if name.startswith("call")
            else f"{port / ordinary - 1:+.0%}"
        )
        print(f"| {name} | {ordinary:,.1f} | {port:,.1f} | {more} |")
    if arguments.json:
        arguments.json.write_text(json.dumps({"torch": torch.__version__, "microseconds": found}))


if __name__ == "__main__":
    main()
