"""What a library asks of the loader and of Python, other than torch's libraries and symbols."""

from collections.abc import Iterator

from packaging.specifiers import SpecifierSet

from .. import releases
from ..artifacts.model import Artifact, Binary
from ..releases import exports
from ..releases.symbols import is_python
from .targets import Target
from .verdicts import Verdict, fails, unknown

# glibc keeps this many bytes of static TLS for all libraries that are loaded after the start. Those
# that come before may have used up all but the second number.
SPARE_TLS, _SURE_TLS = 1664, 1024


def unmet(library: Binary, artifact: Artifact, target: Target) -> Iterator[Verdict]:
    elf = library.elf
    if elf.misaligned:
        yield fails(f"has a segment in {library.name} that is not aligned to a page")
    if elf.static_tls > _SURE_TLS:
        reason = f"needs {elf.static_tls:,} bytes of static TLS, and glibc spares {SPARE_TLS:,}"
        yield fails(reason) if elf.static_tls > SPARE_TLS else unknown(f"{reason} for all")
    python = oldest_python(artifact, target.pythons)
    if python and (lacking := python_symbols_after(library, python)):
        yield fails(f"needs {lacking[0]}, which Python {python} lacks")


def oldest_python(artifact: Artifact, pythons: tuple[str, ...]) -> str | None:
    """Of `pythons`, the first that a wheel for Python's stable ABI says that it runs on."""
    floors = [f"3.{tag.interpreter[3:]}" for tag in artifact.tags if tag.abi == "abi3"]
    floor = min((releases.order(f) for f in floors if f[2:].isdigit()), default=None)
    admitted = SpecifierSet(artifact.requires_python)
    suiting = (p for p in pythons if floor and releases.order(p) >= floor and f"{p}.99" in admitted)
    return next(suiting, None)


def python_symbols_after(library: Binary, python: str) -> list[str]:
    """What it takes from Python that only later ones than this export."""
    table, floor = exports.table(exports.PYTHON), releases.order(python)
    used = (symbol.name for symbol in library.elf.imports if is_python(symbol.name))
    firsts = {
        name: min(map(releases.order, table.minors_with(name)), default=floor) for name in used
    }
    return sorted(name for name, first in firsts.items() if first > floor)
