"""The conda channel: a repodata.json for each subdir. A package is read once, when it is added."""

import hashlib
import json
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec

from .. import files
from ..artifacts import reader
from .catalogue import DAMAGE, Entry

_SECTIONS = ("packages", "packages.conda")
# Of index.json. A channel leaves them out, since the subdir says the same.
_DROPPED = ("arch", "platform")
# conda has no yanks. But its solvers, and mamba's and pixi's, take a package that tracks a feature
# only if no other will do, whatever the versions. A pin therefore still finds it.
_YANKED = "keel_yanked"


def record(path: Path, index: Mapping[str, Any], entry: Entry) -> dict[str, Any]:
    """What the channel says of the package at `path`, whose index.json is `index`."""
    md5 = files.digest(path, hashlib.md5(usedforsecurity=False))
    kept = {key: value for key, value in index.items() if key not in _DROPPED}
    return {"depends": [], **kept, "md5": md5, "sha256": entry.sha256, "size": entry.size}


class DamagedPageError(Exception):
    """A repodata.json can't be read."""


def by_file(repodata: Any) -> dict[str, Any]:
    return {name: dict(own) for section in _SECTIONS for name, own in repodata[section].items()}


def listed(page: Path) -> dict[str, Any]:
    """Its records, by file name."""
    try:
        found = by_file(json.loads(page.read_bytes()))
        for own in found.values():
            msgspec.convert(own["depends"], list[str])
    except (OSError, *DAMAGE) as error:
        raise DamagedPageError from error
    return found


def records(
    site: Path, entries: Iterable[Entry], offered: Mapping[str, Any], *, afresh: bool = False
) -> dict[str, Any]:
    """By sha256, as `offered` has those of this run's packages. `afresh` trusts no page."""
    earlier: dict[str, Any] = {}
    found = {}
    for page in () if afresh else site.glob("conda/*/repodata.json"):
        with suppress(DamagedPageError):  # Its records are made again from the packages.
            earlier |= {str(own.get("sha256")): own for own in listed(page).values()}
    for entry in entries:
        if entry.format == "conda":
            path = site / entry.path
            own = (
                earlier.get(entry.sha256)
                or offered.get(entry.sha256)
                or record(path, reader.read(path).conda_index, entry)
            )
            found[entry.sha256] = _marked(own, entry.yanked is not None)
    return found


def _marked(own: dict[str, Any], is_yanked: bool) -> dict[str, Any]:
    stored = own.get("track_features") or ""
    features = re.findall(r"[^\s,]+", stored) if isinstance(stored, str) else stored
    if (_YANKED in features) == is_yanked:
        return own
    features = [*(word for word in features if word != _YANKED), *[_YANKED] * is_yanked]
    rest = {key: value for key, value in own.items() if key != "track_features"}
    return {**rest, "track_features": " ".join(features)} if features else rest


def pages(site: Path, entries: Iterable[Entry], records: Mapping[str, Any]) -> dict[str, str]:
    """A subdir that has lost its last package keeps an empty page, so that a solve still works."""
    packages = [entry for entry in entries if entry.format == "conda"]
    subdirs = {page.parent.name for page in site.glob("conda/*/repodata.json")}
    # Clients take a channel without noarch for no channel.
    subdirs |= {name for entry in packages for name in (entry.folder, "noarch")}
    channel: dict[str, Any] = {
        subdir: {"info": {"subdir": subdir}, "repodata_version": 1, **{s: {} for s in _SECTIONS}}
        for subdir in sorted(subdirs)
    }
    for entry in packages:
        section = _SECTIONS[entry.file.endswith(".conda")]
        channel[entry.folder][section][entry.file] = records[entry.sha256]
    return {
        f"conda/{subdir}/repodata.json": json.dumps(repodata, sort_keys=True) + "\n"
        for subdir, repodata in channel.items()
    }
