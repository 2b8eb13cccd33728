"""Ends the processes that keel started, with all that they started in turn."""

import contextlib
import ctypes
import os
import signal
import time
from collections import defaultdict
from collections.abc import Collection, Iterator
from pathlib import Path

_SIGNALS = (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM)
_GRACE_SECONDS = 2
_PR_SET_CHILD_SUBREAPER = 36


def _descendants(spared: Collection[int] = ()) -> list[int]:
    """This process's, without those `spared` and theirs."""
    children = defaultdict(list)
    for folder in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError, IndexError):  # It has just ended.
            parent = (folder / "stat").read_bytes().rpartition(b")")[2].split()[1]
            children[int(parent)].append(int(folder.name))
    found = [os.getpid()]
    for process in found:  # It grows as we go.
        found += [child for child in children[process] if child not in spared]
    return found[1:]


def _end(spared: Collection[int]) -> None:
    """Asks first, so that a tool can delete what it was writing."""
    started, asked = time.monotonic(), set()
    # Not for ever: one that sudo started can't be ended.
    while (left := _descendants(spared)) and time.monotonic() - started < 2 * _GRACE_SECONDS:
        for process in left:
            with contextlib.suppress(ProcessLookupError, PermissionError, ChildProcessError):
                if time.monotonic() - started > _GRACE_SECONDS:
                    os.kill(process, signal.SIGKILL)
                elif process not in asked:
                    asked.add(process)
                    os.kill(process, signal.SIGTERM)
                os.waitpid(process, os.WNOHANG)
        time.sleep(0.01)


@contextlib.contextmanager
def ended_afterwards() -> Iterator[None]:
    """No process that the block starts outlives it. For use within `ended_on_signal`."""
    earlier = set(_descendants())
    try:
        yield
    finally:
        _end(earlier)


def _adopt_orphans(adopt: bool) -> None:
    """Keeps a process among our descendants when its parent ends, or it starts a new session."""
    if prctl := getattr(ctypes.CDLL(None), "prctl", None):  # Linux alone has it.
        prctl(_PR_SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (adopt, 0, 0, 0)))


@contextlib.contextmanager
def ended_on_signal() -> Iterator[None]:
    """A signal ends what the block started, and then the block, by SystemExit: it cleans up."""
    earlier = set(_descendants())
    # What `nohup` ignores stays ignored.
    heeded = [number for number in _SIGNALS if signal.getsignal(number) is not signal.SIG_IGN]

    def leave(number: int, frame: object) -> None:
        for other in heeded:  # A closing terminal sends two, and the second would cut this short.
            signal.signal(other, signal.SIG_IGN)
        _end(earlier)
        raise SystemExit(128 + number)

    handlers = {number: signal.signal(number, leave) for number in heeded}
    _adopt_orphans(True)
    try:
        yield
    finally:
        _adopt_orphans(False)
        for number, handler in handlers.items():
            signal.signal(number, handler)
