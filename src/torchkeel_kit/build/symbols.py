"""Moves the debug symbols of a package's libraries into files of their own."""

import hashlib
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

from elftools.elf.elffile import ELFFile

from . import process

# An ELF file's machine, for each architecture. A package may also hold code for GPUs.
_MACHINES = {"x86_64": "EM_X86_64", "aarch64": "EM_AARCH64"}
# A note's three words and its owner's name.
_NOTE_HEADER = 16


_read: Callable[[IO[bytes]], Any] = ELFFile


def libraries(tree: Path) -> list[Path]:
    def is_elf(path: Path) -> bool:
        with path.open("rb") as file:
            return file.read(4) == b"\x7fELF"

    return sorted(p for p in tree.rglob("*") if p.is_file() and not p.is_symlink() and is_elf(p))


def _has_symbols(library: Path, architecture: str) -> bool:
    with library.open("rb") as file:
        elf = _read(file)
        linked = elf["e_machine"] == _MACHINES[architecture] and elf["e_type"] != "ET_REL"
        return bool(linked and elf.get_section_by_name(".symtab"))


def _stamp(path: Path, digest: bytes) -> str:
    """Gives it a build ID from `digest`, if it has one at all."""
    with path.open("r+b") as file:
        if not (note := _read(file).get_section_by_name(".note.gnu.build-id")):
            return ""
        identity = digest[: note["sh_size"] - _NOTE_HEADER]
        file.seek(note["sh_offset"] + _NOTE_HEADER)
        file.write(identity)
        return identity.hex()


def split(tree: Path, into: Path, architecture: str, path: str) -> None:
    """`into` gets the layout of gdb's `debug-file-directory`. `path` is a PATH to binutils."""
    objcopy = shutil.which(f"{architecture}-conda-linux-gnu-objcopy", path=path) or "objcopy"
    for library in libraries(tree):
        if not _has_symbols(library, architecture):
            continue
        (kept := into / f"{library.name}.debug").parent.mkdir(parents=True, exist_ok=True)
        if kept.exists():
            kept = into / f"{'.'.join(library.relative_to(tree).parts)}.debug"
        for options in (
            ("--only-keep-debug", "--compress-debug-sections", library, kept),
            ("--strip-all", library),
        ):
            process.run([objcopy, *options], f"taking the symbols out of {library.name}")
        # The linker's own ID also covers the symbols, which name the build's temporary files.
        _stamp(library, bytes(32))
        digest = hashlib.sha256(library.read_bytes()).digest()
        _stamp(library, digest)
        if identity := _stamp(kept, digest):
            link = into / ".build-id" / identity[:2] / f"{identity[2:]}.debug"
            link.parent.mkdir(parents=True, exist_ok=True)
            link.unlink(missing_ok=True)
            link.symlink_to(f"../../{kept.name}")
