"""The members of an archive or a folder, as streams.

Nothing is ever written under a member's name. Names that would leave the folder are refused all the
same, because the matrix hands these files to installers.
"""

import bz2
import gzip
import lzma
import os
import stat
import struct
import sys
import tarfile
import zipfile
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from .window import CHUNK, DamagedError

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

# torch's own wheel has about 12,000 members, and unpacks to under 2 GiB at about 2 to 1.
MOST_MEMBERS = 250_000
MOST_BYTES = 32 << 30
# Past this size, the contents may be only so many times the archive.
RATIO_FROM, MOST_RATIO = 1 << 30, 200

_LONGEST_PATH, _DEEPEST_PATH = 4096, 100
# zipfile unpacks these a piece at a time. With the others, one read may fill the memory.
_ZIP_METHODS = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)

# What the decompressors raise on damaged input.
UNPACK_ERRORS = (
    zipfile.BadZipFile,
    tarfile.TarError,
    zlib.error,
    lzma.LZMAError,
    zstd.ZstdError,
    struct.error,
    EOFError,
    OSError,
    RuntimeError,
    ValueError,
    OverflowError,
)


class RefusedError(Exception):
    """The artifact may be whole, but keel won't read it. The message has the cause and remedy."""


@dataclass(frozen=True)
class Member:
    name: str
    size: int = 0
    # Valid until the next member. None for a link.
    stream: IO[bytes] | None = None
    # For a link, its target from the link's own folder.
    link: str = ""


class _Limits:
    def __init__(self, packed: int) -> None:
        self.members = self.size = 0
        self.most = min(MOST_BYTES, max(RATIO_FROM, MOST_RATIO * packed))

    def add(self, members: int, size: int) -> None:
        self.members += members
        self.size += size
        remedy = "Real packages are far smaller; split it, or name its libraries one by one"
        if self.members > MOST_MEMBERS:
            raise RefusedError(f"it has more than the limit of {MOST_MEMBERS:,} members. {remedy}")
        if self.size > self.most:
            raise RefusedError(f"it unpacks past its limit of {self.most:,} bytes. {remedy}")


def _checked(name: str) -> str:
    if len(name) > _LONGEST_PATH:
        raise DamagedError(f"a member's name has {len(name):,} characters")
    if name.count("/") > _DEEPEST_PATH:
        raise RefusedError(
            f"a member is past the limit of {_DEEPEST_PATH} folders deep. Move it up"
        )
    parts = [part for part in name.split("/") if part not in ("", ".")]
    if name.startswith(("/", "\\")) or ".." in name.replace("\\", "/").split("/"):
        raise RefusedError(f"its member {name} would leave the folder. Don't install it")
    return "/".join(parts)


def resolve_links(links: dict[str, str], files: set[str]) -> dict[str, str]:
    """Where each link leads, through the others. Refuses any way out of the folder."""
    for name in [*files, *links] if links else []:
        folder = name
        while folder := folder.rpartition("/")[0]:
            if folder in links:
                raise RefusedError(f"its member {name} is written through a link. Don't install it")
    return {name: _follow(name, links) for name in links}


def _follow(name: str, links: dict[str, str]) -> str:
    reached: list[str] = []
    pending, hops = name.split("/")[::-1], 0
    while pending:
        part = pending.pop()
        target = links.get("/".join([*reached, part]))
        if (part == ".." and not reached) or (target or "").startswith("/"):
            raise RefusedError(f"its link {name} leads out of the folder. Don't install it")
        if target is not None:
            hops += 1
            if target.count("/") > _DEEPEST_PATH:
                raise DamagedError(f"its link {name} has an impossibly long target")
            if hops > 40:
                raise DamagedError(f"its link {name} leads in a circle")
            pending += target.split("/")[::-1]
        elif part == "..":
            reached.pop()
        elif part not in ("", "."):
            reached.append(part)
    return "/".join(reached)


def _open_zip(path: Path, limits: _Limits) -> zipfile.ZipFile:
    # Only zip64 can count past 65,535. Reading that count first spares parsing a huge directory.
    with path.open("rb") as stream:
        stream.seek(max(0, stream.seek(0, os.SEEK_END) - 98))
        tail = stream.read()
    if tail.startswith(b"PK\x06\x06") and len(tail) == 98:
        _Limits(0).add(struct.unpack_from("<Q", tail, 32)[0], 0)
    archive = zipfile.ZipFile(path)
    try:
        members = archive.infolist()
        limits.add(len(members), sum(info.file_size for info in members))
        if len({info.header_offset for info in members}) < len(members):
            raise DamagedError("two of its members share their bytes")
        for info in members:
            if info.compress_type not in _ZIP_METHODS or info.flag_bits & 1:
                raise RefusedError(
                    f"its member {info.filename} is encrypted, or compressed by another method "
                    "than deflate, which not every installer reads. Pack it again with deflate"
                )
    except (RefusedError, DamagedError):
        archive.close()
        raise
    return archive


def of_wheel(path: Path) -> Iterator[Member]:
    with _open_zip(path, _Limits(path.stat().st_size)) as archive:
        for info in archive.infolist():
            name = _checked(info.filename)
            if name and not info.is_dir():
                with archive.open(info) as stream:
                    if stat.S_ISLNK(info.external_attr >> 16):
                        yield Member(name, link=os.fsdecode(stream.read(_LONGEST_PATH)))
                    else:
                        yield Member(name, info.file_size, stream)


class _TarHeader(tarfile.TarInfo):
    """tarfile reads an extended header into memory, whatever size it claims."""

    def _proc_member(self, archive: tarfile.TarFile) -> Any:
        if self.size < 0 or (not self.isreg() and self.size > 1 << 16):
            raise DamagedError(f"a tar header claims {self.size:,} bytes")
        return super()._proc_member(archive)  # type: ignore[misc]


def _of_tar(stream: Any, limits: _Limits) -> Iterator[Member]:
    # Read in order, it only ever seeks forward. tarfile's stream mode would copy every byte twice.
    with tarfile.open(fileobj=stream, mode="r:", tarinfo=_TarHeader, encoding="utf-8") as archive:
        for info in archive:
            limits.add(1, info.size)
            name = _checked(info.name)
            if len(info.linkname) > _LONGEST_PATH:
                raise DamagedError(f"its link {name} has an impossibly long target")
            if info.issym():
                yield Member(name, link=info.linkname)
            elif info.islnk():
                yield Member(name, link="../" * name.count("/") + _checked(info.linkname))
            elif info.isreg() and not info.issparse() and info.size >= 0:
                yield Member(name, info.size, archive.extractfile(info))
            elif not info.isdir():
                raise RefusedError(f"its member {name} is not a plain file. Don't install it")
    # The checksums come at the end of the stream.
    while rest := stream.read(CHUNK):
        limits.add(0, len(rest))


def of_conda(path: Path) -> Iterator[Member]:
    limits = _Limits(path.stat().st_size)
    if path.name.endswith(".tar.bz2"):
        with bz2.open(path) as stream:
            yield from _of_tar(stream, limits)
        return
    with _open_zip(path, _Limits(path.stat().st_size)) as archive:
        for part in ("info-", "pkg-"):
            names = [name for name in archive.namelist() if name.startswith(part)]
            if len(names) != 1:
                raise DamagedError(f"it has {len(names)} {part}*.tar.zst members instead of one")
            with archive.open(names[0]) as packed, zstd.open(packed) as unpacked:
                yield from _of_tar(unpacked, limits)


def of_sdist(path: Path) -> Iterator[Member]:
    with gzip.open(path) as stream:
        yield from _of_tar(stream, _Limits(path.stat().st_size))


def of_folder(root: Path) -> Iterator[Member]:
    """Links are not followed: a target inside the folder is read under its own name."""
    limits = _Limits(MOST_BYTES)

    def fail(error: OSError) -> None:
        raise error

    for folder, subfolders, names in os.walk(root, onerror=fail):
        subfolders.sort()
        for path in (Path(folder, name) for name in sorted(names)):
            name, status = path.relative_to(root).as_posix(), path.lstat()
            limits.add(1, status.st_size)
            if stat.S_ISLNK(status.st_mode):
                target = Path(os.path.realpath(path))
                if root.resolve() in target.parents and not target.is_symlink():
                    yield Member(name, link=os.path.relpath(target, path.parent.resolve()))
                elif ".so" in path.suffixes:
                    raise RefusedError(f"its link {name} leads out of the folder. Name the target")
            elif stat.S_ISREG(status.st_mode):
                with path.open("rb") as stream:
                    yield Member(name, status.st_size, stream)
