"""The user's cache of toolchains, headers, build folders and test environments.

CMake's configure step imports this module, so it uses the standard library alone.
"""

import fcntl
import hashlib
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from .progress import say

_COMPLETE = ".keel-complete"


def root() -> Path:
    if named := os.environ.get("KEEL_CACHE"):
        return Path(named).expanduser().absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "keel"


def key(*parts: object) -> str:
    """A short name that changes whenever one of `parts` does."""
    return hashlib.sha256("\0".join(map(str, parts)).encode()).hexdigest()[:12]


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Keeps other processes out of `folder`. The lock dies with its holder."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    with folder.with_name(folder.name + ".lock").open("w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            say(f"waiting for another process that is using {folder}")
            fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def is_complete(folder: Path) -> bool:
    return (folder / _COMPLETE).exists()


def ensure(folder: Path, fill: Callable[[Path], None]) -> Path:
    """Returns `folder`, calling `fill(folder)` first unless an earlier call completed it.

    The folder is filled in place, because environments record their own path. What an interrupted
    call left is deleted.
    """
    if is_complete(folder):
        return folder
    with locked(folder):
        if not is_complete(folder):
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir()
            try:
                fill(folder)
            except BaseException:
                shutil.rmtree(folder, ignore_errors=True)
                raise
            (folder / _COMPLETE).touch()
    return folder
