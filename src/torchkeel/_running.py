"""`python -m torchkeel run`: runs a program, as Python would, under `enable()`."""

import argparse
import atexit
import runpy
import sys
from collections.abc import Sequence
from pathlib import Path

from .routing import enable, routed

SUMMARY = "run [--report] SCRIPT|-m MODULE [ARGS] runs a program with torchkeel in torch's place."


def _report() -> None:
    lines = []
    for name, counts in routed().items():
        lines.append(f"  {name}: took {counts['taken']}")
        lines += [f"    left {count}: {reason}" for reason, count in counts["left"].items()]
    said = lines or ["  the program called no operator that it has"]
    print("torchkeel:", *said, sep="\n", file=sys.stderr)


def main(words: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(prog="python -m torchkeel run", description=SUMMARY)
    parser.add_argument("--report", action="store_true", help="at exit, say what ran on torchkeel")
    parser.add_argument("-m", dest="is_module", action="store_true", help="PROGRAM is a module")
    parser.add_argument("program", metavar="PROGRAM")
    # All that follows the program is its own.
    end = next((i + 1 for i, word in enumerate(words) if not word.startswith("-")), len(words))
    given = parser.parse_args(words[:end])
    if not given.is_module and not Path(given.program).exists():
        parser.error(f"{given.program} doesn't exist. Name a script, or a module after -m.")
    enable()
    if given.report:
        atexit.register(_report)
    sys.argv = [given.program, *words[end:]]
    if given.is_module:
        runpy.run_module(given.program, run_name="__main__", alter_sys=True)
        return
    if sys.path[0] == str(Path.cwd()):
        sys.path[0] = str(Path(given.program).resolve().parent)
    runpy.run_path(given.program, run_name="__main__")
