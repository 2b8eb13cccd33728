"""`keel cache`."""

import argparse
import fcntl
import os
import shutil
import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from pathlib import Path

import filelock

from ..errors import InputError
from ..progress import say
from ..toml_file import suggest
from . import COMPLETE, lock, root

# Nothing else is touched: KEEL_CACHE may name a folder that has other things in it.
KINDS = {
    "builds": "build folders of projects",
    "conda-build": "what an interrupted conda build left",
    "toolchains": "compilers and conda-build",
    "libraries": "those of host-requires",
    "headers": "of torch and the vendors",
    "build-tools": "Python packages that builds need",
    "sdists": "sources of ports",
    "wheels": "those that the audit fetched",
    "environments": "the matrix's installs of torch",
    "pythons": "the matrix's interpreters",
}
_DAY = 24 * 60 * 60
_DOOMED = ".deleting-"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("kinds", nargs="*", metavar="KIND", help="default: all of them")
    parser.add_argument(
        "--prune",
        nargs="?",
        type=float,
        const=30,
        metavar="DAYS",
        help="delete what was last used DAYS or more ago; default: 30. 0 deletes all that is idle",
    )


def _entries(kind: str) -> Iterator[Path]:
    """keel has locked each folder that it made."""
    for path in sorted((root() / kind).glob("*")):
        if path.is_dir() and (Path(lock(path).lock_file).exists() or path.name.startswith(_DOOMED)):
            yield path


def _size(folders: Iterable[Path]) -> int:
    """A file with several links counts once."""
    blocks = {}
    for top, _, names in (found for folder in folders for found in os.walk(folder)):
        for name in names:
            try:
                status = Path(top, name).lstat()
            except FileNotFoundError:
                continue
            blocks[status.st_ino] = status.st_blocks
    return 512 * sum(blocks.values())


def _last_use(folder: Path) -> float:
    return max(path.lstat().st_mtime for path in (folder, *folder.iterdir()))


def _delete(folder: Path, days: float) -> None:
    # First out of place, so that an interrupted deletion leaves nothing that looks whole.
    doomed = folder.with_name(_DOOMED + folder.name.removeprefix(_DOOMED))
    try:
        with ExitStack() as held:
            if folder != doomed:
                held.enter_context(lock(folder).acquire(blocking=False))
                if time.time() - _last_use(folder) < days * _DAY:
                    return
                if (folder / COMPLETE).exists():
                    marker = held.enter_context((folder / COMPLETE).open("rb"))
                    fcntl.flock(marker, fcntl.LOCK_EX | fcntl.LOCK_NB)
                folder.rename(doomed)
    except (filelock.Timeout, BlockingIOError):
        say(f"keeping {folder}, which another process is using")
    except FileNotFoundError:
        return  # Another process has deleted it.
    else:
        shutil.rmtree(doomed, ignore_errors=True)


def run(arguments: argparse.Namespace) -> int:
    for kind in arguments.kinds:
        if kind not in KINDS:
            raise InputError(f"the cache has no kind {kind!r}. {suggest(kind, KINDS)}")
    if arguments.prune is not None and not arguments.prune >= 0:
        raise InputError(f"--prune is {arguments.prune:g}. Give a number of days, 0 or more.")
    total = 0
    for kind in dict.fromkeys(arguments.kinds or KINDS):
        if arguments.prune is not None:
            for folder in _entries(kind):
                _delete(folder, arguments.prune)
        total += (size := _size(entries := [*_entries(kind)]))
        print(f"{size / 1e6:>9,.0f} MB {len(entries):>5}  {kind:<13} {KINDS[kind]}")
    print(f"{total / 1e6:>9,.0f} MB in {root()}")
    return 0
