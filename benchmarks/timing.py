"""Times rivals against each other on one device."""

import statistics
import time
from collections.abc import Callable, Mapping

import torch

Work = Callable[[], object]


def _cpu_seconds(work: Work, calls: int) -> list[float]:
    times = []
    for _ in range(calls):
        started = time.perf_counter()
        work()
        times.append(time.perf_counter() - started)
    return times


def _gpu_seconds(work: Work, calls: int) -> list[float]:
    # Overwriting this before each call leaves no input in L2, and gives the host a head start.
    flush = torch.empty(256 << 20, dtype=torch.uint8, device="cuda")
    pairs = [[torch.Event("cuda", enable_timing=True) for _ in range(2)] for _ in range(calls)]
    for start, end in pairs:
        flush.zero_()
        start.record()
        work()
        end.record()
    torch.cuda.synchronize()
    return [start.elapsed_time(end) / 1000 for start, end in pairs]


def race(rivals: Mapping[str, Work], device: str, budget: float) -> dict[str, float]:
    """Each rival's median seconds for a call, from about `budget` seconds of calls.

    They take turns, in three rounds, so that a drift in clocks or load falls on all alike.
    """
    measure = _cpu_seconds if device == "cpu" else _gpu_seconds
    calls = {
        name: max(2, min(100, int(budget / 3 / measure(work, 2)[1])))
        for name, work in rivals.items()
    }
    times: dict[str, list[float]] = {name: [] for name in rivals}
    for _ in range(3):
        for name, work in rivals.items():
            times[name] += measure(work, calls[name])
    return {name: statistics.median(seconds) for name, seconds in times.items()}
