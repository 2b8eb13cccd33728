"""What torchkeel costs beside its kernels' time: its import, and memory."""

import ctypes
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path

import calls
import grouped
import linalg
import torch
from case import Reading
from timing import wait
from torch import Tensor

import torchkeel

# With the bytecode that an installer would have left, wherever the package lies.
_TIME_IMPORT = """
import compileall, sys, time, torch
sys.pycache_prefix = sys.argv[1]
compileall.compile_dir(sys.argv[2], quiet=1)
started = time.perf_counter()
import torchkeel
print(time.perf_counter() - started)
"""


def _import_ms() -> float:
    with tempfile.TemporaryDirectory() as cache:
        command = sys.executable, "-c", _TIME_IMPORT, cache, Path(torchkeel.__file__).parent
        return 1000 * float(subprocess.check_output(command))


def _status(field: str) -> int:
    found = re.search(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())
    if found is None:
        raise RuntimeError(f"this system does not report a process's {field}")
    return 1024 * int(found[1])


def _resident() -> int:
    """The process's bytes in use. What malloc keeps for later would hide growth, so it goes."""
    ctypes.CDLL(None).malloc_trim(0)
    return _status("VmRSS")


def _growth_mb(device: str, count: int) -> float:
    """Of the host's and the GPU's memory together, over calls of each family in turn."""
    pairs = calls.pairs(device)
    works = [pairs[name][0] for name in ("flash_attn_func", "grouped_mm")]
    works.append(partial(torchkeel.linalg.cholesky_ex, *linalg.inputs("cholesky", device, 2, 3)))

    def in_use_after(count: int) -> int:
        for index in range(count):
            works[index % len(works)]()
        wait(device)
        return _resident() + (0 if device == "cpu" else torch.cuda.memory_allocated())

    before = in_use_after(3000)
    return (in_use_after(count) - before) / 1e6


def _extra_mb(device: str, work: Callable[[], Sequence[Tensor]]) -> float:
    """The most memory in use during `work`, less its inputs and outputs."""
    work()
    if device == "cpu":
        before = _resident()
        Path("/proc/self/clear_refs").write_text("5")  # resets the peak
        outputs, peak = work(), _status("VmHWM")
    else:
        before = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        outputs, peak = work(), torch.cuda.max_memory_allocated()
    return max(0, peak - before - sum(tensor.nbytes for tensor in outputs)) / 1e6


def _attention_mb(device: str, length: int) -> float:
    grad, *leaves = (
        torch.randn(1, length, 4, 64, dtype=torch.bfloat16, device=device, requires_grad=True)
        for _ in range(4)
    )

    def train() -> Sequence[Tensor]:
        out = torchkeel.flash_attn.flash_attn_func(*leaves, causal=True)
        return out, *torch.autograd.grad(out, leaves, grad)

    return _extra_mb(device, train)


def _grouped_mb(device: str, rows: int) -> float:
    offs = torch.tensor(grouped.skewed(64, rows), device=device).cumsum(0)
    x, w = torch.randn(rows, 256, device=device), torch.randn(64, 256, 256, device=device).mT
    return _extra_mb(device, lambda: [torchkeel.grouped_mm(x, w, offs=offs)])


def readings(device: str, tiny: bool) -> Iterator[Reading]:
    yield Reading("I-import", "`import torchkeel`, after torch", "ms", _import_ms)
    length = 32 if tiny else 1024 if device == "cpu" else 4096
    for n in (length, 10 * length):
        work = (
            f"beyond inputs and outputs, attention and gradients bf16, 1 x {n} x 4/4 x 64, causal"
        )
        yield Reading(f"R-length-{n}", work, "MB", partial(_attention_mb, device, n))
    rows = 16 * length
    work = f"beyond inputs and outputs, grouped_mm fp32, 64 groups, {rows} rows, k 256, n 256"
    yield Reading("R-groups", work, "MB", partial(_grouped_mb, device, rows))
    count = 1000 if tiny else 1_000_000
    yield Reading(
        "R-calls", f"growth over {count:,} calls", "MB", partial(_growth_mb, device, count)
    )
