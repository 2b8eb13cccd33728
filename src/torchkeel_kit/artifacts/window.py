"""Bounds-checked reads from a binary file that may be damaged or very large."""

import struct
from typing import IO, Any

# Small enough that the allocator reuses its buffers, instead of mapping fresh pages for each.
CHUNK = 1 << 16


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

    def find(self, magic: bytes, start: int, end: int) -> int | None:
        # Reads grow, so that a search costs no more than the distance to its find.
        size = 256
        while start < end:
            chunk = self.read(start, min(size + len(magic) - 1, end - start), "a section")
            if (found := chunk.find(magic)) >= 0:
                return start + found
            start, size = start + size, min(4 * size, CHUNK)
        return None
