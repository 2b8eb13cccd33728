"""Internal: which releases export which symbols, as one table for each library.

Releases share most of their symbols, so a table lists each once. It is xz-compressed text: a header
line with the format's version and the minor releases, then sorted `SYMBOL MASK` lines, where bit i
of the hexadecimal mask stands for release i of the header. Look-ups bisect the text itself.
"""

import functools
import lzma
from collections.abc import Collection
from pathlib import Path

from ..errors import InputError
from . import ARCHITECTURE, MISMATCH, SCHEMA, folder_of, learned_folders, order

# The table of the host's libraries. Its one "release" is that of glibc.
HOST = "host"
# The table of CPython's C interface, whose releases are Python's.
PYTHON = "cpython"


class Table:
    def __init__(self, path: Path) -> None:
        self._path = path
        text = lzma.decompress(path.read_bytes()) if path.exists() else b"%d\n" % SCHEMA
        header, _, self._lines = text.partition(b"\n")
        schema, *self._minors = header.decode().split()
        if schema != str(SCHEMA):
            raise InputError(f"{path} {MISMATCH}")
        self._found: dict[str, frozenset[str]] = {}
        self._decode = functools.cache(self._minors_in)

    def minors_with(self, symbol: str) -> frozenset[str]:
        if symbol not in self._found:
            self._found[symbol] = self._decode(self._mask(symbol.encode()))
        return self._found[symbol]

    def write_with(self, minor: str, symbols: Collection[str]) -> None:
        """Rewrites the file so that `minor` exports exactly `symbols`."""
        rows = dict.fromkeys((symbol.encode() for symbol in symbols), frozenset([minor]))
        for line in self._lines.splitlines():
            name, mask = line.split()
            if others := self._decode(mask) - {minor}:
                rows[name] = rows.get(name, frozenset()) | others
        minors = sorted({*self._minors, minor}, key=order)
        lines = [" ".join([str(SCHEMA), *minors]).encode()]
        for name in sorted(rows):
            lines.append(b"%s %x" % (name, sum(1 << minors.index(m) for m in rows[name])))
        self._path.parent.mkdir(parents=True, exist_ok=True)
        self._path.write_bytes(lzma.compress(b"\n".join([*lines, b""])))

    def _minors_in(self, mask: bytes) -> frozenset[str]:
        return frozenset(m for bit, m in enumerate(self._minors) if int(mask, 16) >> bit & 1)

    def _mask(self, symbol: bytes) -> bytes:
        low, high = 0, len(self._lines)
        while low < high:
            start = self._lines.rfind(b"\n", 0, (low + high) // 2) + 1
            end = self._lines.index(b"\n", start)
            name, mask = self._lines[start:end].split()
            if name == symbol:
                return mask
            low, high = (end + 1, high) if name < symbol else (low, start)
        return b"0"


def fresh_table(soname: str, architecture: str = ARCHITECTURE) -> Table:
    return Table(folder_of(architecture) / "exports" / f"{soname}.txt.xz")


class Tables:
    """The kit's table of one library, with those of the releases that were learned."""

    def __init__(self, soname: str, architecture: str = ARCHITECTURE) -> None:
        self._own = fresh_table(soname, architecture)
        self._learned = {
            minor: Table(folder / "exports" / f"{soname}.txt.xz")
            for minor, folder in learned_folders().items()
            if architecture == ARCHITECTURE
        }

    def minors_with(self, symbol: str) -> frozenset[str]:
        found = self._own.minors_with(symbol)
        for minor, other in self._learned.items():
            found = found - {minor} | other.minors_with(symbol)
        return found


_tables = functools.cache(Tables)


def table(soname: str, architecture: str = ARCHITECTURE) -> Tables:
    return _tables(soname, architecture)


def on_every_host(symbol: str) -> bool:
    """Whether glibc or libstdc++ has it on the oldest host that torch runs on."""
    return bool(table(HOST).minors_with(symbol))
