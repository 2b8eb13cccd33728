"""What a library does to the process that loads it, or demands of its CPU."""

import re
from collections.abc import Iterator

from ...artifacts.model import Binary
from ..findings import Finding, finding, some
from ..subject import Subject

# State that must exist once in a process. The small archive that a newer compiler adds lacks it.
_LIBSTDCXX_STATE = ("_ZNSt6locale7classicEv", "_ZNSt5ctypeIcE2idE", "_ZNSt8ios_base4InitC1Ev")
_NAMED_FOR_CPU = re.compile(r"avx|amx|sse4|x86.64.v\d|haswell|skylake", re.IGNORECASE)


def _stack(subject: Subject) -> Iterator[Finding]:
    if found := [lib for lib in subject.artifact.libraries if lib.elf.executable_stack]:
        yield finding(
            "executable-stack",
            f"It asks for an executable stack, in {some(lib.path for lib in found)}, which glibc "
            "refuses from 2.41 on. Link with -Wl,-z,noexecstack.",
            lenient=not any(map(subject.always_loads, found)),
        )


def _subnormals(subject: Subject) -> Iterator[Finding]:
    if found := [lib for lib in subject.artifact.libraries if lib.code.flushes_subnormals]:
        yield finding(
            "flushes-subnormals",
            f"Loading {some(lib.path for lib in found)} makes torch, NumPy and Python flush "
            "subnormal numbers to zero. Link without -ffast-math and -Ofast.",
        )


def exports_libstdcxx(library: Binary) -> bool:
    return not library.name.startswith("libstdc++") and any(
        symbol in library.elf.exports for symbol in _LIBSTDCXX_STATE
    )


def _libstdcxx(subject: Subject) -> Iterator[Finding]:
    if found := [lib.path for lib in subject.artifact.libraries if exports_libstdcxx(lib)]:
        yield finding(
            "exported-libstdcxx",
            f"It exports a static copy of libstdc++, in {some(found)}, which gets mixed with the "
            "one that torch loads and can abort. Link with -Wl,--exclude-libs,ALL.",
        )


def _cpu(subject: Subject) -> Iterator[Finding]:
    libraries = subject.artifact.libraries
    is_checked = any(library.code.checks_cpu for library in subject.layout.owners)
    remedy = "so an older CPU gets SIGILL. Build for x86-64, and choose faster code at run time."
    for library in libraries:
        if _NAMED_FOR_CPU.search(library.path) or library.code.checks_cpu:
            continue
        if level := library.code.built_for:
            yield finding(
                "cpu-too-new",
                f"{library.path} is built for {level}, {remedy}",
                lenient=is_checked or not subject.always_loads(library),
            )
        elif library.code.has_avx and not is_checked:
            yield finding(
                "cpu-too-new",
                f"{library.path} has AVX code, and no library here checks the CPU, {remedy}",
                lenient=True,
            )


RULES = (_stack, _subnormals, _libstdcxx, _cpu)
