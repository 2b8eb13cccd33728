"""`keel index --verify`: reads every file of a site, and changes nothing."""

import json
from collections.abc import Iterator, Mapping, Sequence
from html.parser import HTMLParser
from pathlib import Path
from urllib.parse import unquote

from .. import files
from . import catalogue, channel, simple, staging
from .catalogue import Entry

# Not the time of upload, which a site of version 1 doesn't have.
_ATTRIBUTES = ("data-yanked", "data-requires-python", "data-core-metadata")


def verify(site: Path) -> tuple[int, list[str]]:
    """How many packages the site has, and each of its faults."""
    with staging.locked(site):
        stored = catalogue.load(site)
        damaged = {entry.path: [*_damage(site, entry)] for entry in stored.files}
        faults = [fault for own in damaged.values() for fault in own]
        faults += (
            f"{path}: was withdrawn, and is still there"
            for entry in stored.withdrawn
            for path in entry.published
            if (site / path).exists()
        )
        faults += _index_faults(site, stored.files)
        faults += _channel_faults(site, stored.files, damaged)
        if not (site / "index.html").is_file():
            faults.append("index.html: is missing")
    return len(stored.files), faults


def _damage(site: Path, entry: Entry) -> Iterator[str]:
    for path, digest in entry.published.items():
        if not (site / path).is_file():
            yield f"{path}: is missing"
        elif (found := files.sha256(site / path)) != digest:
            yield f"{path}: has sha256 {found}, and was published with {digest}"


class _Links(HTMLParser):
    """By address, what a page says of each link."""

    def __init__(self, text: str) -> None:
        super().__init__()
        self.found: dict[str, object] = {}
        self.feed(text)

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        if tag == "a":
            given = {name: value or "" for name, value in attrs}
            address, _, digest = given.get("href", "").partition("#")
            self.found[unquote(address)] = digest, *map(given.get, _ATTRIBUTES)


def _index_faults(site: Path, entries: Sequence[Entry]) -> Iterator[str]:
    pages = simple.pages(entries)
    for path, text in pages.items():
        if (site / path).is_file():
            found = _Links((site / path).read_text("utf-8", "replace")).found
            yield from _differences(path, found, _Links(text).found)
        elif len(pages) > 1:
            yield f"{path}: is missing"
    for page in simple.abandoned(site, pages):
        yield f"{page.relative_to(site)}: is of a project that the catalogue doesn't have"


def _channel_faults(
    site: Path, entries: Sequence[Entry], damaged: Mapping[str, list[str]]
) -> Iterator[str]:
    """Each record is compared with the package itself, if that is whole."""
    whole = [entry for entry in entries if not damaged[entry.path]]
    records = channel.records(site, whole, {}, afresh=True)
    for path, text in channel.pages(site, whole, records).items():
        try:
            found = channel.listed(site / path)
        except channel.DamagedPageError:
            yield f"{path}: {'is damaged' if (site / path).exists() else 'is missing'}"
            continue
        folder = path.rpartition("/")[0]
        found = {name: own for name, own in found.items() if not damaged.get(f"{folder}/{name}")}
        yield from _differences(path, found, channel.by_file(json.loads(text)))


def _differences(
    page: str, found: Mapping[str, object], expected: Mapping[str, object]
) -> Iterator[str]:
    for link in sorted({*found, *expected}):
        name = link.removeprefix("../../files/")
        if link not in found:
            yield f"{page}: doesn't list {name}"
        elif link not in expected:
            yield f"{page}: lists {name}, which the catalogue doesn't have"
        elif found[link] != expected[link]:
            yield f"{page}: says other things of {name} than were published"
