"""Keeps other runs out of a site, and drafts files in a hidden folder of it until all are ready."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import filelock

from .. import files


class Staging:
    def __init__(self, site: Path) -> None:
        self.site, self.folder = site, site / ".keel-staging"
        # In the order in which they are to appear.
        self._paths: list[str] = []

    def place(self, path: str) -> Path:
        self._paths.append(path)
        (self.folder / path).parent.mkdir(parents=True, exist_ok=True)
        return self.folder / path

    def write(self, path: str, data: bytes) -> None:
        if not (self.site / path).is_file() or (self.site / path).read_bytes() != data:
            files.write(self.place(path), data)

    def commit(self) -> None:
        for path in self._paths:
            (self.site / path).parent.mkdir(parents=True, exist_ok=True)
            (self.folder / path).replace(self.site / path)


@contextmanager
def locked(site: Path) -> Iterator[None]:
    """The folder itself is locked, so that the site holds no file for it."""
    descriptor = os.open(site, os.O_RDONLY)
    try:
        filelock.lock_descriptor(descriptor)
        yield
    finally:
        os.close(descriptor)


@contextmanager
def staged(site: Path) -> Iterator[Staging]:
    site.mkdir(parents=True, exist_ok=True)
    staging = Staging(site)
    with locked(site):
        shutil.rmtree(staging.folder, ignore_errors=True)
        try:
            yield staging
        finally:
            shutil.rmtree(staging.folder, ignore_errors=True)
