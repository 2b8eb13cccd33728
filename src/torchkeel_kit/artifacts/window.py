"""Bounds-checked reads from a binary file that may be damaged or very large."""

import struct
from collections.abc import Iterator
from typing import IO, Any

_CHUNK = 1 << 20


class DamagedError(ValueError):
    """The bytes are not what their format promises. The message finishes "FILE is damaged: "."""


class Window:
    """A seekable file. No read goes past its end, and none holds more than it was asked for."""

    def __init__(self, stream: IO[bytes]) -> None:
        self.stream = stream
        self.size = stream.seek(0, 2)

    def require(self, offset: int, size: int, what: str) -> None:
        if offset + size > self.size:
            raise DamagedError(
                f"it is cut short ({what} ends at byte {offset + size:,} of {self.size:,})"
            )

    def read(self, offset: int, size: int, what: str) -> bytes:
        self.require(offset, size, what)
        self.stream.seek(offset)
        return self.stream.read(size)

    def unpack(self, layout: str, offset: int, what: str) -> tuple[Any, ...]:
        return struct.unpack(layout, self.read(offset, struct.calcsize(layout), what))

    def chunks(self, start: int, end: int, overlap: int = 0) -> Iterator[tuple[int, bytes]]:
        """(offset, bytes) from `start` to `end`, each running `overlap` bytes into the next."""
        for offset in range(start, end, _CHUNK):
            yield offset, self.read(offset, min(_CHUNK + overlap, end - offset), "a section")

    def find_all(self, magic: bytes, start: int, end: int) -> Iterator[int]:
        for offset, chunk in self.chunks(start, end, len(magic) - 1):
            found = chunk.find(magic)
            while found >= 0:
                yield offset + found
                found = chunk.find(magic, found + 1)
