"""Of a shared function the linker keeps one copy, which may use instructions that a CPU lacks."""

import re

from elftools.elf.elffile import ELFFile

from projects import REPOSITORY
from torchkeel_kit import cache

TUNED = re.compile(r"_(avx2|avx512_bf16|avx512|amx)\.")


def is_tuned(path):
    return TUNED.search(path.name)


def tuned_units():
    """Those that `ci/pixi run install` has left. Other tests build fewer, perhaps right now."""
    ours = f"CMAKE_HOME_DIRECTORY:INTERNAL={REPOSITORY}\n"
    caches = cache.root().glob("builds/cpu-*/CMakeCache.txt")
    native = (c for c in caches if ours in c.read_text() and "aarch64" not in c.read_text())
    newest_first = sorted(native, key=lambda c: -c.stat().st_mtime)
    return max(([*filter(is_tuned, c.parent.rglob("*.o"))] for c in newest_first), key=len)


def shared_functions(path):
    with path.open("rb") as file:
        return [
            symbol.name
            for symbol in ELFFile(file).get_section_by_name(".symtab").iter_symbols()
            if symbol["st_info"]["type"] == "STT_FUNC"
            and symbol["st_info"]["bind"] != "STB_LOCAL"
            and symbol["st_shndx"] != "SHN_UNDEF"
        ]


def test_each_function_of_a_tuned_unit_names_its_instruction_set():
    units = tuned_units()
    assert units
    for path in units:
        isa = TUNED.search(path.name)[1]
        functions = shared_functions(path)
        assert functions
        assert not [name for name in functions if f"{len(isa)}{isa}3Isa" not in name], path.name


def test_only_an_architectures_own_folder_names_its_instruction_sets():
    named = re.compile(r"__AVX|__AMX|immintrin|\b_mm\d*_|\b(avx2|avx512|avx512_bf16|amx)::")
    sources = [path for path in (REPOSITORY / "csrc").rglob("*") if path.is_file()]
    found = {path.parent for path in sources if named.search(path.read_text())}
    own = REPOSITORY / "csrc" / "cpu" / "arch" / "x86_64"
    # Its parent chooses among the architectures.
    assert found == {own, own / "pairs", own.parent}
    named = re.compile(r"__ARM_|arm_neon|\bfmla\b|bfmmla|\b(neon|neon_bf16)::")
    found = {path.parent for path in sources if named.search(path.read_text())}
    assert found == {own.parent / "aarch64", own.parent / "aarch64" / "pairs"}
