"""The user's cache of toolchains, headers, build folders and test environments.

CMake's configure step imports this module, so what it imports is a requirement of each build.
"""

import fcntl
import hashlib
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import filelock

from ..progress import say

COMPLETE = ".keel-complete"
# The markers of the folders that this process uses. `keel cache` leaves those alone.
_held: dict[Path, int] = {}


def root() -> Path:
    if named := os.environ.get("KEEL_CACHE"):
        return Path(named).expanduser().absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "keel"


def key(*parts: object) -> str:
    """A short name that changes whenever one of `parts` does."""
    return hashlib.sha256("\0".join(map(str, parts)).encode()).hexdigest()[:12]


def lock(folder: Path) -> filelock.BaseFileLock:
    """What keeps other processes out of `folder`. It dies with its holder."""
    return filelock.FileLock(folder.with_name(f"{folder.name}.lock"))


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    folder.parent.mkdir(parents=True, exist_ok=True)
    try:
        held = lock(folder).acquire(blocking=False)
    except filelock.Timeout:
        say(f"waiting for another process that is using {folder}")
        held = lock(folder).acquire()
    with held:
        yield


def is_complete(folder: Path) -> bool:
    return (folder / COMPLETE).exists()


def _hold(folder: Path) -> bool:
    """Whether `folder` is complete. If so, it counts as used now, and until this process ends."""
    try:
        marker = os.open(folder / COMPLETE, os.O_RDONLY)
    except FileNotFoundError:
        return False
    fcntl.flock(marker, fcntl.LOCK_SH)
    if folder in _held:
        os.close(_held[folder])
    _held[folder] = marker
    with suppress(OSError):  # A cache may be read-only.
        os.utime(marker)
    return is_complete(folder)


def ensure(folder: Path, fill: Callable[[Path], None]) -> Path:
    """Returns `folder`, calling `fill(folder)` first unless an earlier call completed it.

    The folder is filled in place, because environments record their own path. What an interrupted
    call left is deleted.
    """
    if _hold(folder):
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
            (folder / COMPLETE).touch()
        _hold(folder)
    return folder
