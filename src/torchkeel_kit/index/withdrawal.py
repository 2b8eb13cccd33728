"""`keel index --remove`. The catalogue remembers what was withdrawn, so that it stays out."""

from collections.abc import Iterable

from . import selection
from .catalogue import Catalogue, Entry


def withdraw(catalogue: Catalogue, words: Iterable[str]) -> list[Entry]:
    """Returns the entries that it took out. To name what was withdrawn before is no error."""
    pending = [
        word
        for word in words
        if selection.named(word, catalogue.files) or not selection.named(word, catalogue.withdrawn)
    ]
    chosen = selection.published("--remove", pending, catalogue)
    paths = {entry.path for entry in chosen}
    catalogue.files = [entry for entry in catalogue.files if entry.path not in paths]
    catalogue.withdrawn += chosen
    return chosen
