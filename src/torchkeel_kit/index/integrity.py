"""Tells whether the site's files are those that were published, without reading all of them."""

import contextlib
import json
from collections.abc import Iterable
from pathlib import Path

from .. import cache, files
from ..errors import InputError
from ..terminal import plain
from .catalogue import Entry


class Digests:
    """Files' sha256, remembered in keel's cache for as long as a file is untouched.

    Every write moves a file's ctime, and no program can set it back.
    """

    def __init__(self, site: Path) -> None:
        self._store = cache.root() / "sites" / f"{cache.key(ascii(site.resolve()))}.json"
        self._earlier: dict[str, str] = {}
        self._used: dict[str, str] = {}
        with contextlib.suppress(OSError, ValueError, TypeError):
            self._earlier = dict(json.loads(self._store.read_bytes()))

    @staticmethod
    def _state(path: Path) -> str:
        found = path.stat()
        return f"{found.st_dev} {found.st_ino} {found.st_size} {found.st_ctime_ns}"

    def of(self, path: Path) -> str:
        state = self._state(path)
        if state not in self._used:
            self._used[state] = self._earlier.get(state) or files.sha256(path)
        return self._used[state]

    def note(self, path: Path, digest: str) -> None:
        self._used[self._state(path)] = digest

    def save(self) -> None:
        with contextlib.suppress(OSError, InputError):  # The next run then reads them all.
            self._store.parent.mkdir(parents=True, exist_ok=True)
            files.write(self._store, json.dumps(self._used).encode())


def check(site: Path, entries: Iterable[Entry], offered: set[str], digests: Digests) -> None:
    """A file that is gone is put back if its entry's path is among those `offered`."""
    for entry in entries:
        for name, digest in entry.published.items():
            path = site / name
            if digests.of(path) == digest if path.is_file() else entry.path in offered:
                continue
            state = "has other bytes now" if path.exists() else "is gone"
            raise InputError(
                plain(
                    f"{path} was published and {state}. Restore it from a backup, or delete it "
                    f"and index the original {entry.file} again, or withdraw it with "
                    f"--remove {entry.release}."
                )
            )
