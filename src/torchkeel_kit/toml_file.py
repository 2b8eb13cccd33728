"""Reads the TOML files that people write, and reports a mistake with its file, line and remedy."""

import difflib
import re
import sys
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn, TypeVar

import msgspec

from .errors import InputError

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

# msgspec's names of types, in the words of an error.
_KINDS = {
    "array": 'a list, such as ["a", "b"]',
    "bool": "true or false",
    "int": "a whole number",
    "object": "a table",
    "str": "a string in quotes",
}


class Model(msgspec.Struct, frozen=True, rename="kebab"):
    """The keys of a table and their types, for `Table.parse`. A key has - where a field has _."""


T = TypeVar("T")
M = TypeVar("M", bound=Model)


def suggest(word: str, choices: Collection[str]) -> str:
    """What to write instead of `word`."""
    close = difflib.get_close_matches(word.lower(), list(choices), n=1)
    listed = f"Choose from: {', '.join(choices)}."
    return f"Did you mean {close[0]!r}? {listed}" if close else listed


@dataclass(frozen=True)
class Table:
    """One table of a file. It knows where in the file each of its keys is."""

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
        version = self.get("schema", int, 1)
        if version < 1:
            self.fail("schema", f"expected a version from 1 to {newest}, found {version}.")
        if version > newest:
            self.fail(
                "schema",
                f"this keel reads versions up to {newest}, found {version}. Install a later "
                "torchkeel-kit, from where you got this one.",
            )

    def get(self, key: str, kind: type[T], default: T) -> T:
        return self._convert(key, kind) if key in self else default

    def table(self, key: str) -> "Table":
        values = self.get(key, dict[str, Any], {})
        return Table(self.path, self.text, (*self.name, key), values)

    def parse(self, model: type[M], also: Collection[str] = (), **given: object) -> M:
        """The table as a `model`, but for the fields `given`. It may `also` have those keys."""
        fields = {f.encode_name: f for f in msgspec.structs.fields(model) if f.name not in given}
        self.allow_only([*fields, *also])
        required = [key for key, field in fields.items() if field.required]
        for key in required:
            if key not in self:
                self.fail(key, f"missing. This table needs {', '.join(required)}.")
        found = {f.name: self._convert(key, f.type) for key, f in fields.items() if key in self}
        return model(**found, **given)

    def words(self, key: str) -> tuple[str, ...]:
        """A list of strings or whole numbers, as strings."""
        return tuple(map(str, self.get(key, list[str | int], [])))

    def choices(self, key: str, known: Collection[str]) -> tuple[str, ...]:
        """A list drawn from `known`, in any letter case and order; returned in that of `known`."""
        lowered = {choice.lower() for choice in known}
        words = {word.strip().lower(): word for word in self.words(key)}
        for word, as_written in words.items():
            if word not in lowered:
                self.fail(key, f"unknown value {as_written!r}. {suggest(word, known)}", as_written)
        return tuple(choice for choice in known if choice.lower() in words)

    def _convert(self, key: str, kind: type[T]) -> T:
        try:
            return msgspec.convert(self.values[key], kind)
        except msgspec.ValidationError as error:
            # Such as "Expected `int | str`, got `bool` - at `$[2]`".
            kinds = re.findall(r"\w+", str(error).split("`")[1])
            wanted = " or ".join(_KINDS[kind] for kind in kinds if kind in _KINDS)
            item = re.search(r"\$\[(\d+)\]", str(error))
            found = self.values[key][int(item[1])] if item else self.values[key]
            self.fail(key, f"expected {wanted}, found {found!r}.", found if item else None)


def read(path: Path) -> Table:
    """The file's top table. A byte-order mark and any line ending are fine."""
    try:
        text = path.read_text(encoding="utf-8-sig")
        return Table(path, text, (), tomllib.loads(text))
    except OSError as error:
        raise InputError(f"{path}: can't be read: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}:{line}: not UTF-8 text. Save the file as UTF-8.") from error
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{path}: not valid TOML: {error}.") from error
