"""Reads an artifact in one pass, holding one binary on disk and none in memory."""

import contextlib
import errno
import functools
import re
import shutil
import tempfile
import zlib
from collections.abc import Generator
from pathlib import Path
from typing import IO

from .. import files
from ..errors import InputError
from ..masking import mask
from ..terminal import plain
from . import archives, elf, gpu, layout, metadata, x86
from .archives import Member, RefusedError
from .model import Artifact, Binary, Format
from .window import CHUNK, DamagedError, Window

MOST_METADATA = 64 << 20
# torch's own wheel has about 50.
MOST_BINARIES = 10_000
# Python files are kept, compressed, up to these sizes: of one, and of all. The rest go unread.
LARGEST_SOURCE, _MOST_SOURCE = 1 << 20, 128 << 20
LIBRARY_NAME = re.compile(r"\.so(\.\d+)*$")
_UNPACKED = ("folder", "library")
_FOREIGN_NAME = re.compile(r"\.(dll|pyd|dylib)$")
_LINKER_SCRIPT = re.compile(rb"\s*(/\*|(INPUT|GROUP|OUTPUT_FORMAT)\s*\()")
_FOREIGN_MAGIC = {
    b"MZ": "a Windows binary",
    b"\xcf\xfa\xed\xfe": "a macOS binary",
    b"\xca\xfe\xba\xbe": "a macOS binary",
}


def read(path: Path) -> Artifact:
    """Raises InputError, in one line, for anything that is not a whole Linux artifact."""
    with refusing(path):
        return _read(path)


@contextlib.contextmanager
def refusing(what: object) -> Generator[None, None, None]:
    """Turns what goes wrong in reading `what` into an InputError."""
    try:
        yield
        return
    except RefusedError as error:
        problem = f"{error}."
    except (*archives.UNPACK_ERRORS, KeyError) as error:
        if isinstance(error, OSError) and error.errno not in (None, errno.EINVAL):
            problem = f"{error}. Check that path, and the free space in the temporary folder."
        else:
            cause = mask(str(error)).partition("\n")[0][:300] or type(error).__name__
            problem = f"it is damaged: {cause}. Download or build it again."
    raise InputError(plain(f"{what}: {problem}"))


def _format(path: Path) -> Format:
    if path.is_dir():
        return "folder"
    if not path.is_file():
        what = "it is not a regular file" if path.exists() else "there is no such file"
        raise RefusedError(f"{what}. Name a wheel, a conda package, a folder or a library")
    if path.suffix == ".whl":
        return "wheel"
    return "conda" if path.name.endswith((".conda", ".tar.bz2")) else "library"


def _read(path: Path) -> Artifact:
    artifact = Artifact(path, _format(path))
    if artifact.format == "wheel":
        metadata.of_wheel_name(artifact)
    texts: dict[str, bytes] = {}
    links, room, room_for_source = {}, MOST_METADATA, _MOST_SOURCE
    with contextlib.closing(_members(artifact)) as members:
        for member in members:
            name = member.name
            if artifact.format == "wheel":
                name = re.sub(r"^[^/]+\.data/(purelib|platlib)/", "", name)
            if member.stream is None:
                links[name] = member.link
                continue
            artifact.files.add(name)
            if name.endswith(".py") and member.size <= min(LARGEST_SOURCE, room_for_source):
                room_for_source -= member.size
                packed = zlib.compress(member.stream.read(), 1)
                artifact.sources[name] = functools.partial(zlib.decompress, packed)
            elif not metadata.WANTED.fullmatch(name):
                examine(artifact, name, member.stream, on_disk=artifact.format in _UNPACKED)
            elif (room := room - member.size) < 0:
                raise RefusedError(
                    f"{name} takes its metadata past the limit of {MOST_METADATA >> 20} MiB. "
                    "Real packages have far less; split it"
                )
            else:
                texts[name] = member.stream.read()
    artifact.links = archives.resolve_links(links, artifact.files)
    if artifact.format == "conda":
        metadata.of_conda(artifact, texts)
    elif artifact.format != "library":
        metadata.of_wheel(artifact, texts)
    # Beside Linux libraries, other systems' are only baggage.
    foreign = min(filter(_FOREIGN_NAME.search, artifact.files), default=None)
    if foreign and not artifact.libraries:
        raise RefusedError(f"{foreign} is for Windows or macOS, and {metadata.LINUX_ONLY}")
    if not artifact.name and not artifact.libraries:
        raise RefusedError(
            "it is not a wheel, a conda package or a Linux shared library, and holds no library. "
            "Name such files themselves"
        )
    artifact.binaries.sort(key=lambda binary: binary.path)
    layout.Layout(artifact).check_size()
    if artifact.format != "folder":
        artifact.sha256 = files.sha256(path)
    return artifact


def _members(artifact: Artifact) -> Generator[Member, None, None]:
    path = artifact.path
    if artifact.format == "library":
        with path.open("rb") as stream:
            yield Member(path.name, path.stat().st_size, stream)
    elif artifact.format == "folder":
        yield from archives.of_folder(path)
    elif artifact.format == "wheel":
        yield from archives.of_wheel(path)
    else:
        yield from archives.of_conda(path)


def examine(artifact: Artifact, name: str, stream: IO[bytes], *, on_disk: bool) -> None:
    """Finds binaries by their content, whatever they are called."""
    head = stream.read(64)
    # A conda package's info folder holds its recipe and tests, which are not installed.
    installed = not (artifact.format == "conda" and name.startswith("info/"))
    if installed and head.startswith(elf.MAGIC):
        with contextlib.ExitStack() as stack:
            if not on_disk:
                copy = stack.enter_context(tempfile.TemporaryFile())
                copy.write(head)
                shutil.copyfileobj(stream, copy, CHUNK)
                stream = copy
            _add_binary(artifact, name, Window(stream))
        return
    if installed:
        _refuse_impostor(artifact, name, head)
    while artifact.format == "wheel" and not on_disk and stream.read(CHUNK):
        pass  # zipfile compares the checksum at the member's end.


def _add_binary(artifact: Artifact, name: str, file: Window) -> None:
    try:
        parsed = elf.read(file)
        if not parsed.is_device_code:
            if LIBRARY_NAME.search(name) and not (parsed.is_library or parsed.needed):
                raise DamagedError("it is an ELF file, but not a shared library")
            if len(artifact.binaries) == MOST_BINARIES:
                raise RefusedError(
                    f"it has more than the limit of {MOST_BINARIES:,} libraries and programs. "
                    "Split it, or name its folders one by one"
                )
            artifact.binaries.append(
                Binary(name, parsed, gpu.targets(file, parsed), x86.read(file, parsed))
            )
    except DamagedError as error:
        if artifact.format == "library":
            raise
        raise DamagedError(f"{name}: {error}") from error


def _refuse_impostor(artifact: Artifact, name: str, head: bytes) -> None:
    """Refuses a file that is named as a library and is not one for Linux."""
    foreign = next((what for magic, what in _FOREIGN_MAGIC.items() if head.startswith(magic)), None)
    if foreign and (artifact.format == "library" or LIBRARY_NAME.search(name)):
        raise RefusedError(f"{name} is {foreign}, and {metadata.LINUX_ONLY}")
    if LIBRARY_NAME.search(name) and not _LINKER_SCRIPT.match(head):
        if head.startswith(b"version https://git-lfs"):
            raise RefusedError(
                f"{name} is a Git LFS pointer, not a library. Run `git lfs pull` and build again"
            )
        raise DamagedError(f"{name} is named as a library, but is not an ELF file")
