"""Finds the files that the user names: by NAME==VERSION, or by the name of one file."""

from collections.abc import Iterable

from ..errors import InputError
from ..terminal import plain
from ..toml_file import suggest
from . import identity
from .catalogue import Catalogue, Entry


def named(word: str, entries: Iterable[Entry]) -> list[Entry]:
    name, equals, version = (part.strip() for part in word.partition("=="))
    return [e for e in entries if (identity.is_of(e, name, version) if equals else e.file == name)]


def published(option: str, words: Iterable[str], catalogue: Catalogue) -> list[Entry]:
    """Each word must name something that the site has."""
    chosen: dict[str, Entry] = {}
    for word in words:
        if not (found := named(word, catalogue.files)):
            raise InputError(plain(f"{option}: the site has no {word}. {_hint(word, catalogue)}"))
        chosen |= {entry.path: entry for entry in found}
    return [*chosen.values()]


def _hint(word: str, catalogue: Catalogue) -> str:
    if named(word, catalogue.withdrawn):
        return "It was withdrawn with --remove, which is for good: publish a new version."
    project = [e for e in catalogue.files if word.lower().startswith(e.name.lower())]
    entries = sorted(project or catalogue.files, key=identity.preference)
    known = [*dict.fromkeys(entry.release for entry in entries)][-20:]
    return suggest(word, known) if known else "It has no files: check --out."
