"""Adds files to a site, so that it is whole at every moment.

All the work is done in a hidden folder of the site. Then each file is renamed into place, after the
files that it points to. Nothing else in the site is touched, so it may be a git checkout.
"""

import fcntl
import os
import shutil
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from .. import files
from ..errors import InputError
from ..progress import say
from ..terminal import plain
from . import catalogue, channel, front, simple
from .catalogue import Entry, Run
from .intake import Offer

_STAGING = ".keel-staging"
_PAGES = ("index.html", "simple/index.html", "conda/*/repodata.json")


@contextmanager
def _staging(site: Path) -> Iterator[Path]:
    """Also keeps other runs out of the site."""
    site.mkdir(parents=True, exist_ok=True)
    lock, folder = os.open(site, os.O_RDONLY), site / _STAGING
    try:
        fcntl.flock(lock, fcntl.LOCK_EX)
        shutil.rmtree(folder, ignore_errors=True)
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)
        os.close(lock)


def publish(
    site: Path, offers: Sequence[Offer], runs: Iterable[tuple[str, Run]], look: front.Look
) -> list[Entry]:
    """Returns the entries of the files that the site didn't have."""
    with _staging(site) as staging:
        entries = catalogue.load(site)
        new = [offer.entry for offer in offers if offer.entry.path not in entries]
        _check(site, entries, offers)
        # In the order in which they are to appear.
        staged: dict[str, Path] = {}

        def place(path: str) -> Path:
            staged[path] = staging / "site" / path
            staged[path].parent.mkdir(parents=True, exist_ok=True)
            return staged[path]

        for offer in offers:
            entry = offer.entry
            entry.runs = entries.get(entry.path, entry).runs
            entries[entry.path] = entry
            if not (site / entry.path).exists():
                copy = files.copy(offer.source, place(entry.path))
                if files.sha256(copy) != entry.sha256:
                    raise InputError(f"{offer.source} changed while it was read. Run this again.")
            if offer.metadata:
                files.write(place(f"{entry.path}.metadata"), offer.metadata)
        listed = [entries[path] for path in sorted(entries)]
        _add_runs(listed, runs)
        packages = {
            e.path: staged.get(e.path, site / e.path) for e in listed if e.format == "conda"
        }
        pages = {
            catalogue.FILE: catalogue.dump(listed),
            **channel.pages(packages, staging / "channel"),
            **simple.pages(listed),
            "index.html": front.page(listed, look),
        }
        for path, text in pages.items():
            files.write(place(path), text.encode())
        for path, draft in staged.items():
            (site / path).parent.mkdir(parents=True, exist_ok=True)
            draft.replace(site / path)
    return new


def _check(site: Path, entries: dict[str, Entry], offers: Sequence[Offer]) -> None:
    foreign = next((page for pattern in _PAGES for page in site.glob(pattern)), None)
    if foreign and not (site / catalogue.FILE).exists():
        raise InputError(
            f"{foreign} is not of a site that keel made, and would be lost. Name another --out."
        )
    offered = {offer.entry.path: offer for offer in offers}
    for path, offer in offered.items():
        published = {entries[path].sha256} if path in entries else set()
        published |= {files.sha256(site / path)} if (site / path).exists() else set()
        if published - {offer.entry.sha256}:
            raise InputError(
                plain(
                    f"{site / path} is published with other bytes than {offer.source} has, and "
                    "users hold its hash. Give the new build a new version or build number."
                )
            )
    for path in entries:
        if path not in offered and not (site / path).is_file():
            raise InputError(
                plain(
                    f"{site / path} was published and is gone. Restore it or, to withdraw it, "
                    f"delete its entry from {site / catalogue.FILE}."
                )
            )


def _add_runs(entries: Sequence[Entry], runs: Iterable[tuple[str, Run]]) -> None:
    by_hash = {entry.sha256: entry for entry in entries}
    strangers = set()
    for digest, run in runs:
        if entry := by_hash.get(digest):
            entry.runs = [*(old for old in entry.runs if old.setting != run.setting), run]
        else:
            strangers.add(digest)
    for digest in sorted(strangers):
        say(plain(f"leaving out the runs of sha256 {digest}, which no file of the site has"))
