"""Loads libraries beside torch. A cell's own Python runs this file, so it can't import the kit.

    python probe.py EXCHANGE.json

Each attempt has a process of its own, forked after `import torch`. So a crash or a hang is that
library's result, and alternatives that register the same operators never meet.
"""

import ctypes
import functools
import importlib
import json
import os
import signal
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any


def _mapped() -> set[str]:
    lines = os.fsdecode(Path("/proc/self/maps").read_bytes()).splitlines()
    return {line.split(None, 5)[-1] for line in lines}


def _in_child(work: Callable[[], object], seconds: int) -> dict[str, Any]:
    started = time.monotonic()
    with tempfile.TemporaryFile() as log, tempfile.TemporaryFile("w+") as answer:
        child = os.fork()
        if child == 0:
            status = 1
            try:
                os.dup2(log.fileno(), 1)
                os.dup2(log.fileno(), 2)
                # The default action ends the process even inside a library's constructor.
                signal.signal(signal.SIGALRM, signal.SIG_DFL)
                signal.alarm(seconds)
                json.dump(work(), answer)
                answer.flush()
                status = 0
            except Exception as error:
                print(error, file=sys.stderr, flush=True)
            finally:
                os._exit(status)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        log.seek(max(0, log.seek(0, os.SEEK_END) - 16384))
        answer.seek(0)
        text = answer.read()
        return {
            # A constructor that calls exit(0) has not loaded.
            "status": None if status == -signal.SIGALRM else status or int(not text),
            "output": log.read().decode(errors="replace"),
            "seconds": time.monotonic() - started,
            "answer": json.loads(text) if status == 0 and text else [],
        }


def _load(libraries: list[tuple[str, bool]]) -> list[str]:
    """Loads as torch.ops.load_library does, and returns the files that this brought in."""
    before = _mapped()
    for path, globally in libraries:
        ctypes.CDLL(path, os.RTLD_GLOBAL if globally else os.RTLD_LOCAL)
    return sorted(_mapped() - before)


def _gpus(torch: Any) -> list[str]:
    found = []
    if torch.cuda.is_available():
        found.append("rocm" if torch.version.hip else "cuda")
    if hasattr(torch, "xpu") and torch.xpu.is_available():
        found.append("xpu")
    return found


def main(exchange: Path) -> None:
    request = json.loads(exchange.read_text())
    seconds = request["seconds"]
    torch = importlib.import_module("torch")
    # Before anything else can initialise CUDA, which doesn't survive a fork.
    gpus = _in_child(functools.partial(_gpus, torch), seconds)["answer"]
    for module in request["import_first"]:
        importlib.import_module(module)
    results = []
    for attempts in request["libraries"]:
        for attempt in attempts:
            result = _in_child(functools.partial(_load, attempt), seconds)
            if result["status"] != 1:
                break
        results.append(result)
    exchange.write_text(json.dumps({"gpus": gpus, "results": results}))
    os._exit(0)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
