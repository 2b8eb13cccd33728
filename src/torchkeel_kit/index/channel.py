"""The conda channel: a repodata.json for each subdir. A package is read once, when it is added."""

import hashlib
import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from .. import files
from ..artifacts import reader
from .catalogue import Entry

_SECTIONS = ("packages", "packages.conda")
# Of index.json. A channel leaves them out, since the subdir says the same.
_DROPPED = ("arch", "platform")


def record(path: Path, index: Mapping[str, Any], entry: Entry) -> dict[str, Any]:
    """What the channel says of the package at `path`, whose index.json is `index`."""
    md5 = files.digest(path, hashlib.md5(usedforsecurity=False))
    kept = {key: value for key, value in index.items() if key not in _DROPPED}
    return {"depends": [], **kept, "md5": md5, "sha256": entry.sha256, "size": entry.size}


def _published(page: Path) -> dict[str, Any]:
    """Its records, by sha256. Those of a damaged page are made again from the packages."""
    try:
        stored = json.loads(page.read_bytes())
        return {r["sha256"]: r for section in _SECTIONS for r in stored[section].values()}
    except (ValueError, TypeError, KeyError, AttributeError):
        return {}


def pages(site: Path, entries: Iterable[Entry], offered: Mapping[str, Any]) -> dict[str, str]:
    """`offered` has the records of this run's packages, by sha256.

    A subdir that has lost its last package keeps an empty page, so that a solve still works.
    """
    packages = [entry for entry in entries if entry.format == "conda"]
    earlier = {page.parent.name: _published(page) for page in site.glob("conda/*/repodata.json")}
    # Clients take a channel without noarch for no channel.
    subdirs = {*earlier, *(name for entry in packages for name in (entry.folder, "noarch"))}
    channel: dict[str, Any] = {
        subdir: {"info": {"subdir": subdir}, "repodata_version": 1, **{s: {} for s in _SECTIONS}}
        for subdir in sorted(subdirs)
    }
    for entry in packages:
        path = site / entry.path
        channel[entry.folder][_SECTIONS[entry.file.endswith(".conda")]][entry.file] = (
            earlier.get(entry.folder, {}).get(entry.sha256)
            or offered.get(entry.sha256)
            or record(path, reader.read(path).conda_index, entry)
        )
    return {
        f"conda/{subdir}/repodata.json": json.dumps(repodata, sort_keys=True) + "\n"
        for subdir, repodata in channel.items()
    }
