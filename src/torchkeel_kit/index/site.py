"""Changes a site, so that it is whole at every moment.

All the work is done in a hidden folder of the site. Then each file is renamed into place, after the
files that it points to, and what nothing points to any more is deleted last. Nothing else in the
site is touched, so it may be a git checkout.
"""

import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from .. import files
from ..errors import InputError
from ..masking import mask
from ..progress import say
from ..terminal import plain
from . import catalogue, channel, front, identity, integrity, simple, withdrawal, yanking
from .catalogue import Catalogue, Entry, Run
from .intake import Offer
from .staging import Staging, staged
from .supply import Supply

_PAGES = ("index.html", "simple/index.html", "simple/*/index.html", "conda/*/repodata.json")


@dataclass(frozen=True)
class Change:
    offers: Sequence[Offer]
    runs: Sequence[tuple[str, Run]]
    # As given to --remove, --yank and --unyank.
    removals: Sequence[str]
    yanks: Sequence[str]
    unyanks: Sequence[str]
    # None keeps the site's own.
    reason: str | None
    title: str | None
    url: str | None
    # Whether to make the channel's pages from the packages alone.
    afresh: bool


def apply(site: Path, change: Change, digests: integrity.Digests) -> None:
    with staged(site) as staging:
        stored = catalogue.load(site)
        removed = withdrawal.withdraw(stored, change.removals)
        gone = {entry.sha256 for entry in stored.withdrawn}
        offers = [offer for offer in change.offers if offer.entry.sha256 not in gone]
        _check(site, stored, offers, digests)
        added = _add_files(staging, stored, offers)
        yanked, unyanked = yanking.apply(stored, change.yanks, change.unyanks, change.reason)
        _add_runs(stored, change.runs)
        stored.title = stored.title if change.title is None else change.title
        stored.url = stored.url if change.url is None else change.url
        offered = {offer.entry.sha256: offer.record for offer in offers}
        records = channel.records(site, stored.files, offered, afresh=change.afresh)
        supply = Supply(stored, records)
        pages = {
            catalogue.FILE: catalogue.dump(stored),
            **channel.pages(site, stored.files, records),
            **simple.pages(stored.files),
            "index.html": front.page(stored, supply),
        }
        for path, text in pages.items():
            staging.write(path, text.encode())
        staging.commit()
        # Of earlier withdrawals too, in case that run was killed.
        for entry in stored.withdrawn:
            for path in entry.published:
                (site / path).unlink(missing_ok=True)
        for page in simple.abandoned(site, pages):
            page.unlink()
            with suppress(OSError):  # It holds somebody else's files.
                page.parent.rmdir()
        for entry in added:
            digests.note(site / entry.path, entry.sha256)
        digests.save()
    yanked += (entry for entry in added if entry.yanked is not None and entry not in yanked)
    done = {"removed": removed, "added": added, "yanked": yanked, "unyanked": unyanked}
    for verb, entries in done.items():
        for entry in entries:
            say(plain(f"{verb} {entry.path}"))
    for verb, effect in (("yanked", "still brings in"), ("removed", "can't be installed without")):
        users = yanking.pinned_by(done[verb], stored, supply)
        for release in dict.fromkeys(entry.release for entry in users):
            say(plain(f"warning: {release} {effect} what was {verb}. Consider --yank {release}"))


def _check(
    site: Path, stored: Catalogue, offers: Sequence[Offer], digests: integrity.Digests
) -> None:
    foreign = next((page for pattern in _PAGES for page in site.glob(pattern)), None)
    if foreign and not (site / catalogue.FILE).exists():
        raise InputError(
            f"{foreign} is not of a site that keel made, and would be lost. Name another --out."
        )
    identity.check(site, stored, offers)
    integrity.check(site, stored.files, {offer.entry.path for offer in offers}, digests)
    for offer in offers:
        path = site / offer.entry.path
        if path.exists() and digests.of(path) != offer.entry.sha256:
            raise InputError(
                plain(
                    f"{path} is there with other bytes than {offer.source} has, and users may "
                    "hold its hash. Build it with a new version."
                )
            )
    for entry in (*stored.files, *(offer.entry for offer in offers)):
        if mask(entry.path) != entry.path:
            raise InputError(
                plain(
                    f"the name {entry.file} holds one of your passwords or tokens, so no page "
                    "may link to it. Change that secret, or unset its variable for this command."
                )
            )


def _add_files(staging: Staging, stored: Catalogue, offers: Sequence[Offer]) -> list[Entry]:
    """Returns the entries that the site didn't have."""
    entries, added = {entry.path: entry for entry in stored.files}, []
    for offer in offers:
        entry = offer.entry
        if not (staging.site / entry.path).exists():
            copy = files.copy(offer.source, staging.place(entry.path))
            if files.sha256(copy) != entry.sha256:
                raise InputError(f"{offer.source} changed while it was read. Run this again.")
        if offer.metadata:
            staging.write(f"{entry.path}.metadata", offer.metadata)
        if earlier := entries.get(entry.path):
            entry.runs, entry.uploaded, entry.yanked = (
                earlier.runs,
                earlier.uploaded,
                earlier.yanked,
            )
        else:
            added.append(entry)
        entries[entry.path] = entry
    now = catalogue.timestamp(time.time())
    for entry in added:
        entry.uploaded = now
    yanking.inherit(added, stored.files)
    stored.files = [entries[path] for path in sorted(entries)]
    return added


def _add_runs(stored: Catalogue, runs: Iterable[tuple[str, Run]]) -> None:
    by_hash = {entry.sha256: entry for entry in (*stored.withdrawn, *stored.files)}
    strangers = set()
    for digest, run in runs:
        if entry := by_hash.get(digest):
            entry.runs = [*(old for old in entry.runs if old.setting != run.setting), run]
        else:
            strangers.add(digest)
    for digest in sorted(strangers):
        say(plain(f"leaving out the runs of sha256 {digest}, which no file of the site has"))
