"""What an x86-64 library's machine code and notes say of the CPU that it needs, and changes."""

import re
import struct
from dataclasses import dataclass

from .elf import Elf
from .window import CHUNK, Window

# stmxcsr, `or` with the bits that flush subnormals, ldmxcsr: the body of gcc's crtfastmath.o.
_SET_FAST_MATH = re.compile(rb"\x0f\xae.{1,4}\x81.{1,4}\x40\x80\x00\x00\x0f\xae", re.DOTALL)
_CPUID = b"\x0f\xa2"
# vzeroupper, before an instruction that ends a function. Compilers emit it only in AVX code.
_LEAVES_AVX = re.compile(rb"\xc5\xf8\x77(?:[\xc3\x5b\x5d\xc9]|\x41[\x5c-\x5f]|\x48[\x81\x83]\xc4)")
_ASKS_ANOTHER = re.compile(r"cpu_?(?:capability|features|info|model|supports)|getauxval", re.I)
# GNU_PROPERTY_X86_ISA_1_NEEDED and its size. Bit n of its value stands for x86-64-v(n + 1).
_ISA_NEEDED = struct.pack("<II", 0xC0008002, 4)
_MARCH = re.compile(rb"-march=([\w-]+)")
_BASELINES = {b"x86-64", b"nocona", b"k8"}
_LARGEST_NOTE = 1 << 16


@dataclass(frozen=True)
class Code:
    # A constructor makes the thread that loads it flush subnormal numbers to zero.
    flushes_subnormals: bool = False
    # What its notes say that all of it needs, such as "x86-64-v4", if that is past the baseline.
    built_for: str | None = None
    # It asks the CPU what it has, or another library to.
    checks_cpu: bool = False
    # Only looked for where it makes no check.
    has_avx: bool = False


def read(file: Window, elf: Elf) -> Code:
    if elf.architecture != "x86_64" or not elf.is_library:
        return Code()
    bodies = (file.read(at, min(48, file.size - at), "a constructor") for at in elf.constructors)
    flushes = any(map(_SET_FAST_MATH.search, bodies))
    text = [(start, end) for name, start, end in elf.sections if name == ".text"][:1]
    checks = any(_ASKS_ANOTHER.search(symbol.name) for symbol in elf.imports) or any(
        file.find(_CPUID, start, end) is not None for start, end in text
    )
    has_avx = not checks and any(
        _LEAVES_AVX.search(file.read(at, min(CHUNK + 8, end - at), "the code"))
        for start, end in text
        for at in range(start, end, CHUNK)
    )
    return Code(flushes, _noted_level(file, elf) or _recorded_march(file, elf), checks, has_avx)


def _head(file: Window, start: int, end: int) -> bytes:
    return file.read(start, min(end - start, _LARGEST_NOTE), "a note")


def _noted_level(file: Window, elf: Elf) -> str | None:
    notes = _head(file, *elf.properties).partition(_ISA_NEEDED)[2]
    level = int.from_bytes(notes[:4], "little").bit_length()
    return f"x86-64-v{level}" if level > 1 else None


def _recorded_march(file: Window, elf: Elf) -> str | None:
    """From -frecord-gcc-switches. One unit for the baseline means that the others may be chosen."""
    found = next((span for name, *span in elf.sections if name == ".GCC.command.line"), (0, 0))
    units = [_MARCH.findall(line)[-1:] for line in _head(file, *found).split(b"\0") if line]
    if units and all(unit and unit[0] not in _BASELINES for unit in units):
        return f"-march={units[0][0].decode()}"
    return None
