"""What installers take for one release, or for one file of it, however it is spelt."""

import re
from collections.abc import Sequence
from pathlib import Path

from packaging.utils import canonicalize_name, parse_wheel_filename
from packaging.version import InvalidVersion, Version

from ..errors import InputError
from ..terminal import plain
from .catalogue import Catalogue, Entry, by_project
from .intake import Offer


def _same_version(one: str, other: str) -> bool:
    try:
        return Version(one) == Version(other)
    except InvalidVersion:  # conda allows more, and ignores case and final zeros in those too
        first, second = (re.sub(r"(\.0+)+$", "", text.lower()) for text in (one, other))
        return first == second


def age(entry: Entry) -> Version:
    try:
        return Version(entry.version)
    except InvalidVersion:  # conda allows more
        return Version("0")


def preference(entry: Entry) -> tuple[bool, Version]:
    """Installers take the greatest. Unlike conda, pip and uv put a pre-release last."""
    return entry.format == "conda" or not age(entry).is_prerelease, age(entry)


def is_of(entry: Entry, name: str, version: str) -> bool:
    same_name = canonicalize_name(entry.name) == canonicalize_name(name)
    return same_name and _same_version(entry.version, version)


def _rivals(one: Entry, other: Entry) -> bool:
    """Whether an installer could take either of these files of one release for the other."""
    if one.format != other.format:
        return False
    if one.format == "wheel":
        (*_, build, tags), (*_, other_build, other_tags) = (
            parse_wheel_filename(entry.file) for entry in (one, other)
        )
        return build == other_build and bool(tags & other_tags)
    if one.format == "conda":
        builds = {entry.stem.rpartition("-")[2] for entry in (one, other)}
        return len(builds) == 1 and len({one.folder, other.folder} - {"noarch"}) < 2
    return True


def check(site: Path, catalogue: Catalogue, offers: Sequence[Offer]) -> None:
    """Refuses an offer that would give users other bytes for what they have installed or locked."""
    groups = by_project([*catalogue.files, *catalogue.withdrawn], canonicalize_name)
    gone = {entry.path for entry in catalogue.withdrawn}
    added: set[str] = set()
    for offer in offers:
        entry = offer.entry
        project = groups.setdefault(canonicalize_name(entry.name), [])
        release = [other for other in project if _same_version(other.version, entry.version)]
        if any((o.path, o.sha256) == (entry.path, entry.sha256) for o in release):
            continue
        rival = next(
            (o for o in release if _rivals(entry, o) and not _twins(entry, o, added)), None
        )
        if release and all(other.path in gone for other in release):
            problem = f"{entry.release} was withdrawn, and {offer.source} would bring it back"
        elif rival and rival.path in added:
            problem = f"installers can't tell {offer.source} from {rival.file} beside it"
        elif rival:
            problem = (
                f"installers would take {offer.source} for {site / rival.path}, which was "
                f"published {'already' if rival.sha256 == entry.sha256 else 'with other bytes'}, "
                "and users hold its hash"
            )
        else:
            project.append(entry)
            added.add(entry.path)
            continue
        raise InputError(plain(f"{problem}. Move it away, or build it with a new version."))


def _twins(entry: Entry, other: Entry, added: set[str]) -> bool:
    """A conda package may be published in both of its formats at once."""
    stems = {(one.folder, one.stem) for one in (entry, other)}
    return other.path in added and len(stems) == 1
