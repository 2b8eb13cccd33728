"""`keel index --remove`. The catalogue remembers what was withdrawn, so that it stays out."""

from collections.abc import Iterable

from ..errors import InputError
from ..terminal import plain
from ..toml_file import suggest
from . import identity
from .catalogue import Catalogue, Entry


def named(word: str, entries: Iterable[Entry]) -> list[Entry]:
    """Those that `word` means: it is NAME==VERSION, or the name of one file."""
    name, equals, version = (part.strip() for part in word.partition("=="))
    return [e for e in entries if (identity.is_of(e, name, version) if equals else e.file == name)]


def withdraw(catalogue: Catalogue, words: Iterable[str]) -> list[Entry]:
    """Returns the entries that it took out."""
    chosen: dict[str, Entry] = {}
    for word in words:
        found = named(word, catalogue.files)
        if not (found or named(word, catalogue.withdrawn)):
            known = [*dict.fromkeys(entry.release for entry in catalogue.files)][-20:]
            hint = suggest(word, known) if known else "It has no files: check --out."
            raise InputError(plain(f"--remove: the site has no {word}. {hint}"))
        chosen |= {entry.path: entry for entry in found}
    catalogue.files = [entry for entry in catalogue.files if entry.path not in chosen]
    catalogue.withdrawn += chosen.values()
    return [*chosen.values()]
