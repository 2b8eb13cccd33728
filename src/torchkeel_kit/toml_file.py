"""Reads the TOML files that people write, and reports a mistake with its file, line and remedy."""

import difflib
import re
import sys
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

from .errors import InputError

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib


def suggest(word: str, choices: Collection[str]) -> str:
    """What to write instead of `word`."""
    close = difflib.get_close_matches(word.lower(), list(choices), n=1)
    listed = f"Choose from: {', '.join(choices)}."
    return f"Did you mean {close[0]!r}? {listed}" if close else listed


@dataclass(frozen=True)
class Table:
    """One table of a file, with getters that check the type of each value."""

    path: Path
    text: str
    name: tuple[str, ...]
    values: dict[str, Any]

    def __iter__(self) -> Iterator[str]:
        return iter(self.values)

    def __contains__(self, key: str) -> bool:
        return key in self.values

    def fail(self, key: str, problem: str, value: object = None) -> NoReturn:
        """Raises an error at the line of `key`, or of `value` within that key's list."""
        # Each name along the path follows the one before it, whichever way the tables are written.
        position = 0
        ends = [(part, r"[\"']?\s*[=.\]]") for part in (*self.name, key)]
        for word, end in ends if value is None else [*ends, (str(value), r"(?![\w-])")]:
            pattern = re.compile(rf"#[^\n]*|(?<![\w-])({re.escape(word)}){end}")
            found = (match for match in pattern.finditer(self.text, position) if match[1])
            position = next((match.end(1) for match in found), position)
        line = self.text.count("\n", 0, position) + 1
        raise InputError(f"{self.path}:{line}: {'.'.join((*self.name, key))}: {problem}")

    def allow_only(self, keys: Collection[str]) -> None:
        for key in self.values:
            if key not in keys:
                self.fail(key, f"unknown key. {suggest(key, keys)}")

    def check_schema(self, newest: int) -> None:
        """Refuses a format from the future. A file that names no version is version 1."""
        version = self._get("schema", 1, int, "a whole number")
        if version < 1:
            self.fail("schema", f"expected a version from 1 to {newest}, found {version}.")
        if version > newest:
            self.fail(
                "schema",
                f"this keel reads versions up to {newest}, found {version}. Install a later "
                "torchkeel-kit, from where you got this one.",
            )

    def table(self, key: str) -> "Table":
        return Table(self.path, self.text, (*self.name, key), self._get(key, {}, dict, "a table"))

    def string(self, key: str, default: str = "") -> str:
        return str(self._get(key, default, str, "a string in quotes"))

    def strings(self, key: str) -> tuple[str, ...]:
        items = self._get(key, [], list, 'a list, such as ["a", "b"]')
        for item in items:
            if not isinstance(item, str):
                self.fail(key, f"expected strings in quotes, found {item!r}.", item)
        return tuple(items)

    def words(self, key: str) -> tuple[str, ...]:
        """A list of strings or whole numbers, as strings."""
        items = self._get(key, [], list, 'a list, such as ["a", "b"]')
        for item in items:
            if type(item) not in (str, int):
                self.fail(key, f"expected strings or whole numbers, found {item!r}.", item)
        return tuple(map(str, items))

    def choices(self, key: str, known: Collection[str]) -> tuple[str, ...]:
        """A list drawn from `known`, in any letter case and order; returned in that of `known`."""
        lowered = {choice.lower() for choice in known}
        words = {word.strip().lower(): word for word in self.words(key)}
        for word, as_written in words.items():
            if word not in lowered:
                self.fail(key, f"unknown value {as_written!r}. {suggest(word, known)}", as_written)
        return tuple(choice for choice in known if choice.lower() in words)

    def _get(self, key: str, default: object, kind: type, wanted: str) -> Any:
        value = self.values.get(key, default)
        if type(value) is not kind:
            self.fail(key, f"expected {wanted}, found {value!r}.")
        return value


def read(path: Path) -> Table:
    """The file's top table. A byte-order mark and any line ending are fine."""
    try:
        data = path.read_bytes()
        text = data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
        text = re.sub(r"\r\n?", "\n", text)
        return Table(path, text, (), tomllib.loads(text))
    except OSError as error:
        raise InputError(f"{path}: can't be read: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}:{line}: not UTF-8 text. Save the file as UTF-8.") from error
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{path}: not valid TOML: {error}.") from error
