"""Cached torch environments, each lent to one cell at a time as a throw-away copy.

An environment records its own path. So it is built at the path where cells use it, moved aside as a
template, and hard-linked back for each cell: nothing that a cell installs reaches the next.
"""

import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import filelock

from .. import cache
from ..progress import say

_SIZE = "bytes"


def _root() -> Path:
    return cache.root() / "environments"


def _link(source: str, target: str) -> None:
    try:
        os.link(source, target)
    except OSError:
        shutil.copy2(source, target)


def _size(folder: Path) -> int:
    walk = os.walk(folder)
    return sum(Path(top, name).lstat().st_size for top, _, names in walk for name in names)


@contextmanager
def borrowed(name: str, build: Callable[[Path], None], budget: float) -> Iterator[Path]:
    """A fresh copy of the environment `name`, which `build(prefix)` makes the first time."""
    folder = _root() / name
    prefix = folder / "env"

    def fill(template: Path) -> None:
        build(prefix)
        (folder / _SIZE).write_text(str(_size(prefix)))
        prefix.rename(template)

    try:
        with cache.locked(folder):
            try:
                shutil.rmtree(prefix, ignore_errors=True)
                template = cache.ensure(folder / "template", fill)
                (folder / _SIZE).touch()
                _trim(budget)
                shutil.copytree(template, prefix, symlinks=True, copy_function=_link)
                yield prefix
            finally:
                shutil.rmtree(prefix, ignore_errors=True)
    finally:
        _trim(budget)


def _trim(budget: float) -> None:
    """Deletes the environments that were used longest ago, but none that is in use."""
    sizes = []
    for record in _root().glob(f"*/{_SIZE}"):
        try:
            sizes.append((record.stat().st_mtime_ns, int(record.read_text()), record.parent))
        except (OSError, ValueError):
            continue  # Another process is writing or deleting it.
    total = sum(size for _, size, _ in sizes)
    for _, size, folder in sorted(sizes):
        if total <= budget:
            return
        with suppress(filelock.Timeout), cache.lock(folder).acquire(blocking=False):
            say(f"deleting the environment {folder.name} to stay within the disk budget")
            # First out of place, so that an interrupted deletion leaves nothing that looks whole.
            if (folder / "template").exists():
                shutil.rmtree(folder / "env", ignore_errors=True)
                (folder / "template").rename(folder / "env")
            shutil.rmtree(folder, ignore_errors=True)
            total -= size
