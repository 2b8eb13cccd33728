"""What the dynamic loader sees in an ELF file.

Like the loader, this goes by the program headers, so stripping the section headers hides nothing.
pyelftools parses the headers. The symbol table is unpacked in bulk, because libtorch_cpu.so has
tens of thousands of entries.
"""

import functools
import struct
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from elftools.construct import ConstructError
from elftools.elf.structs import ELFStructs

from .window import DamagedError, Window

MAGIC = b"\x7fELF"

# Named as in wheel tags.
_ARCHITECTURES = {
    "EM_X86_64": "x86_64",
    "EM_AARCH64": "aarch64",
    "EM_386": "i686",
    "EM_ARM": "armv7l",
    "EM_PPC64": "ppc64le",
    "EM_S390": "s390x",
    "EM_RISCV": "riscv64",
}
_DEVICES = ("EM_CUDA", "EM_AMDGPU", "EM_INTEL205")
_LARGEST_TABLE = 64 << 20
_MOST_ENTRIES = 1 << 16
_WEAK = 2
_PIE = 0x08000000
_STATIC_TLS = 0x10
_EXECUTABLE = 1
_PAGE = 4096
# Of x86-64: an address within the library, and a variable's fixed offset in each thread's storage.
_RELATIVE, _THREAD_OFFSET = 8, 18


class Import(NamedTuple):
    """An undefined symbol that must resolve, and the library that its version ties it to."""

    name: str
    library: str | None


@dataclass
class Elf:
    architecture: str
    # False for programs and object files, which nobody can dlopen.
    is_library: bool = False
    is_device_code: bool = False
    soname: str | None = None
    needed: tuple[str, ...] = ()
    search_path: tuple[str, ...] = ()
    # DT_RPATH also serves the libraries that it needs. DT_RUNPATH doesn't.
    search_path_is_inherited: bool = False
    imports: tuple[Import, ...] = ()
    exports: frozenset[str] = frozenset()
    versions_needed: dict[str, tuple[str, ...]] = field(default_factory=dict)
    versions_defined: tuple[str, ...] = ()
    # (name, start, end) in the file. Empty if the section headers were stripped.
    sections: tuple[tuple[str, int, int], ...] = ()
    # A segment's address and its place in the file differ by a part of a page.
    misaligned: bool = False
    executable_stack: bool = False
    # The rest is read for x86-64 alone. The bytes of thread-local storage that it needs set aside.
    static_tls: int = 0
    # Where in the file its constructors start, and where its GNU property notes start and end.
    constructors: tuple[int, ...] = ()
    properties: tuple[int, int] = (0, 0)


def read(file: Window) -> Elf:
    """Raises DamagedError unless `file` is a whole ELF file."""
    try:
        return _Reader(file).read()
    except ConstructError as error:
        raise DamagedError(f"its ELF headers can't be parsed ({error})") from error


def names(file: Window) -> bytes:
    """Its table of symbols' and libraries' names. This takes far less time than `read`."""
    try:
        return _Reader(file).names()
    except ConstructError as error:
        raise DamagedError(f"its ELF headers can't be parsed ({error})") from error


class _Strings:
    """A string table. Overlapping names could decode to far more than the file holds."""

    def __init__(self, table: bytes) -> None:
        self.table = table
        self.allowance = 8 * len(table) + (1 << 20)

    def __getitem__(self, offset: int) -> str:
        end = self.table.find(b"\0", offset) if offset < len(self.table) else -1
        self.allowance -= end - offset
        if end < 0 or self.allowance < 0:
            raise DamagedError("a name runs outside its string table")
        return self.table[offset:end].decode(errors="backslashreplace")


@functools.lru_cache(maxsize=16)
def _layouts(little_endian: bool, bits: int, kind: object = None, machine: object = None) -> Any:
    """Making these takes longer than reading a small library."""
    untyped: Any = ELFStructs
    layouts = untyped(little_endian=little_endian, elfclass=bits)
    layouts.create_basic_structs()
    layouts.create_advanced_structs(kind, machine)
    return layouts


class _Reader:
    def __init__(self, file: Window) -> None:
        self.file = file
        magic, width, order = file.unpack("4sBB", 0, "the ELF header")
        if magic != MAGIC or width not in (1, 2) or order not in (1, 2):
            raise DamagedError("it has no valid ELF header")
        self.wide = width == 2
        self.order = "<" if order == 1 else ">"
        shape = order == 1, 32 * width
        self.header = self._parse(_layouts(*shape).Elf_Ehdr, 0, "the ELF header")
        self.structs = _layouts(*shape, self.header.e_type, self.header.e_machine)
        self.segments: list[Any] = []
        self.tags: dict[str, list[int]] = {}

    def read(self) -> Elf:
        header = self.header
        elf = Elf(_ARCHITECTURES.get(header.e_machine, f"machine {header.e_machine}"))
        elf.is_device_code = header.e_machine in _DEVICES
        if elf.is_device_code:
            return elf
        table = self.names()
        elf.sections = tuple(self._sections())
        if not self.tags:
            return elf
        names = _Strings(table)

        def strings(tag: str) -> list[str]:
            return [names[offset] for offset in self.tags.get(tag, [])]

        elf.soname = next(iter(strings("DT_SONAME")), None)
        has_interpreter = any(segment.p_type == "PT_INTERP" for segment in self.segments)
        is_program = self.tags.get("DT_FLAGS_1", [0])[0] & _PIE or (
            has_interpreter and not elf.soname
        )
        elf.is_library = header.e_type == "ET_DYN" and not is_program
        elf.needed = tuple(dict.fromkeys(strings("DT_NEEDED")))
        paths = strings("DT_RUNPATH") or strings("DT_RPATH")
        elf.search_path = tuple(part for path in paths if path for part in path.split(":"))
        elf.search_path_is_inherited = "DT_RUNPATH" not in self.tags
        needs = list(self._versions_needed(names))
        versions: dict[str, list[str]] = {}
        for _, library, version in needs:
            versions.setdefault(library, []).append(version)
        elf.versions_needed = {library: tuple(found) for library, found in versions.items()}
        elf.versions_defined = tuple(self._versions_defined(names))
        self._read_symbols(elf, names, {index: library for index, library, _ in needs})
        self._read_demands(elf)
        return elf

    def names(self) -> bytes:
        header = self.header
        self.segments = self._array(
            self.structs.Elf_Phdr, header.e_phoff, header.e_phnum, "the program header table"
        )
        for segment in self._of_type("PT_LOAD"):
            self.file.require(segment.p_offset, segment.p_filesz, "a segment")
        dynamic = next(self._of_type("PT_DYNAMIC"), None)
        if dynamic is None or not dynamic.p_filesz:
            return b""
        self._read_tags(dynamic)
        return self._table(self._at("DT_STRTAB"), self._one("DT_STRSZ"), "the names")

    def _of_type(self, kind: str) -> Iterator[Any]:
        return (segment for segment in self.segments if segment.p_type == kind)

    def _read_demands(self, elf: Elf) -> None:
        """What it asks of the loader, besides libraries and symbols."""
        elf.misaligned = any((s.p_vaddr - s.p_offset) % _PAGE for s in self._of_type("PT_LOAD"))
        stacks = [segment.p_flags & _EXECUTABLE for segment in self._of_type("PT_GNU_STACK")]
        is_x86 = self.wide and elf.architecture == "x86_64"
        # There, a library that doesn't say is taken to want one.
        elf.executable_stack = any(stacks) if stacks else is_x86
        if not is_x86:
            return
        size = max((segment.p_memsz for segment in self._of_type("PT_TLS")), default=0)
        if size and self.tags.get("DT_FLAGS", [0])[0] & _STATIC_TLS and self._fixes_own_tls():
            elf.static_tls = size
        elf.constructors = tuple(filter(None, map(self._offset_of, self._constructors())))
        for notes in self._of_type("PT_GNU_PROPERTY"):
            elf.properties = notes.p_offset, notes.p_offset + notes.p_filesz

    def _relocations(self) -> Iterator[tuple[int, int, int]]:
        """The address, kind and addend of each, of 64-bit files. The symbol is above the kind."""
        if "DT_RELA" in self.tags and self._one("DT_RELASZ"):
            start, count = self._at("DT_RELA"), self._one("DT_RELASZ") // 24
            for first in range(0, count, 1024):
                size = 24 * min(1024, count - first)
                part = self.file.read(start + 24 * first, size, "the relocations")
                yield from struct.iter_unpack(f"{self.order}3Q", part)

    def _fixes_own_tls(self) -> bool:
        """The flag is also set by a use of another library's variable, which costs no room."""
        for symbol in (i >> 32 for _, i, _ in self._relocations() if i & 0xFFFF == _THREAD_OFFSET):
            at = self._at("DT_SYMTAB") + 24 * symbol + 6
            if not symbol or self._words("H", at, 1, "a symbol")[0]:
                return True
        return False

    def _constructors(self) -> list[int]:
        """Their addresses, which are in the array itself or in the relocations that fill it."""
        count = min(self.tags.get("DT_INIT_ARRAYSZ", [0])[0] // 8, _MOST_ENTRIES)
        if not count:
            return []
        start = self._one("DT_INIT_ARRAY")
        found = list(self._words("Q", self._at("DT_INIT_ARRAY"), count, "the constructors"))
        for address, kind, addend in () if all(found) else self._relocations():
            if kind == _RELATIVE and 0 <= address - start < 8 * count:
                found[(address - start) // 8] = addend
                if address - start == 8 * (count - 1):
                    break
        return found

    def _parse(self, layout: Any, offset: int, what: str) -> Any:
        return layout.parse(self.file.read(offset, layout.sizeof(), what))

    def _array(self, layout: Any, offset: int, count: int, what: str) -> list[Any]:
        size = layout.sizeof()
        self.file.require(offset, count * size, what)
        return [self._parse(layout, offset + i * size, what) for i in range(count)]

    def _table(self, offset: int, size: int, what: str) -> bytes:
        if size > _LARGEST_TABLE:
            raise DamagedError(f"it claims {size:,} bytes for {what}")
        return self.file.read(offset, size, what)

    def _sections(self) -> Iterator[tuple[str, int, int]]:
        header = self.header
        if not header.e_shoff:
            return
        sections = self._array(
            self.structs.Elf_Shdr, header.e_shoff, header.e_shnum, "the section header table"
        )
        if not 0 < header.e_shstrndx < len(sections):
            return
        table = sections[header.e_shstrndx]
        names = _Strings(self._table(table.sh_offset, table.sh_size, "the section names"))
        for section in sections:
            if section.sh_type == "SHT_PROGBITS":
                self.file.require(section.sh_offset, section.sh_size, "a section")
                yield names[section.sh_name], section.sh_offset, section.sh_offset + section.sh_size

    def _read_tags(self, dynamic: Any) -> None:
        layout = self.structs.Elf_Dyn
        size = layout.sizeof()
        for index in range(min(dynamic.p_filesz // size, _MOST_ENTRIES)):
            entry = self._parse(layout, dynamic.p_offset + index * size, "the dynamic table")
            if entry.d_tag == "DT_NULL":
                return
            self.tags.setdefault(entry.d_tag, []).append(entry.d_val)
        raise DamagedError("its dynamic table has no end")

    def _one(self, tag: str) -> int:
        if tag not in self.tags:
            raise DamagedError(f"its dynamic table lacks {tag}")
        return self.tags[tag][-1]

    def _at(self, tag: str) -> int:
        """The file offset of the address that `tag` holds."""
        if (offset := self._offset_of(self._one(tag))) is None:
            raise DamagedError(f"{tag} points outside the file")
        return offset

    def _offset_of(self, address: int) -> int | None:
        for segment in self._loaded:
            if 0 <= address - segment.p_vaddr < segment.p_filesz:
                return int(address - segment.p_vaddr + segment.p_offset)
        return None

    @functools.cached_property
    def _loaded(self) -> list[Any]:
        if len(found := list(self._of_type("PT_LOAD"))) > 256:
            raise DamagedError(f"it claims {len(found):,} segments")
        return found

    def _chain(self, layout: Any, offset: int, link: str) -> Iterator[tuple[int, Any]]:
        """The entries of a linked list of version records, with their offsets."""
        for _ in range(256):
            entry = self._parse(layout, offset, "a symbol version")
            yield offset, entry
            if not entry[link]:
                return
            offset += entry[link]
        raise DamagedError("its list of symbol versions has no end")

    def _versions_needed(self, names: _Strings) -> Iterator[tuple[int, str, str]]:
        if "DT_VERNEED" in self.tags:
            for at, need in self._chain(
                self.structs.Elf_Verneed, self._at("DT_VERNEED"), "vn_next"
            ):
                for _, aux in self._chain(self.structs.Elf_Vernaux, at + need.vn_aux, "vna_next"):
                    yield aux.vna_other, names[need.vn_file], names[aux.vna_name]

    def _versions_defined(self, names: _Strings) -> Iterator[str]:
        if "DT_VERDEF" in self.tags:
            for at, entry in self._chain(self.structs.Elf_Verdef, self._at("DT_VERDEF"), "vd_next"):
                aux = self._parse(self.structs.Elf_Verdaux, at + entry.vd_aux, "a symbol version")
                yield names[aux.vda_name]

    def _words(self, code: str, offset: int, count: int, what: str) -> tuple[int, ...]:
        table = self._table(offset, count * struct.calcsize(code), what)
        return struct.unpack(f"{self.order}{count}{code}", table)

    def _symbol_count(self) -> int:
        """The dynamic table doesn't state it, but the hash table and the relocations imply it."""
        if "DT_GNU_HASH" not in self.tags:
            return self._words("I", self._at("DT_HASH"), 2, "the hash table")[1]
        at = self._at("DT_GNU_HASH")
        buckets, first, blooms, _ = self._words("I", at, 4, "the hash table")
        at += 16 + blooms * (8 if self.wide else 4)
        last = max(self._words("I", at, buckets, "the hash table"), default=0)
        if last < max(first, 1):  # It exports nothing, and then `first` need not count the imports.
            return max(first, 1 + max(self._relocated_symbols(), default=0))
        at += 4 * (buckets + last - first)
        for step in range(_MOST_ENTRIES):
            if self._words("I", at + 4 * step, 1, "the hash table")[0] & 1:
                return last + step + 1
        raise DamagedError("its hash table has no end")

    def _relocated_symbols(self) -> Iterator[int]:
        code, shift, word = ("Q", 32, 8) if self.wide else ("I", 8, 4)
        plt_stride = 3 if self.tags.get("DT_PLTREL") == [7] else 2
        for tag, size, stride in (
            ("DT_RELA", "DT_RELASZ", 3),
            ("DT_REL", "DT_RELSZ", 2),
            ("DT_JMPREL", "DT_PLTRELSZ", plt_stride),
        ):
            if tag in self.tags and self._one(size):
                words = self._words(code, self._at(tag), self._one(size) // word, "the relocations")
                yield from (info >> shift for info in words[1::stride])

    def _read_symbols(self, elf: Elf, names: _Strings, version_owners: dict[int, str]) -> None:
        count = self._symbol_count()
        layout = struct.Struct(self.order + ("IBxH16x" if self.wide else "I8xBxH"))
        table = self._table(self._at("DT_SYMTAB"), count * layout.size, "the symbol table")
        versions = (0,) * count
        if "DT_VERSYM" in self.tags:
            versions = self._words("H", self._at("DT_VERSYM"), count, "the symbol versions")
        imports, exports = [], []
        for (name, info, section), version in zip(layout.iter_unpack(table), versions, strict=True):
            binding = info >> 4
            if binding and section:
                exports.append(names[name])
            elif binding and binding != _WEAK:
                imports.append(Import(names[name], version_owners.get(version & 0x7FFF)))
        elf.imports, elf.exports = tuple(imports), frozenset(exports)
