"""Reads the ROCm wheel's machine code, for every GPU, for a fault of its compiler."""

import itertools
import re
import struct
import subprocess

import pytest

import built
from torchkeel_kit.build import toolchain

pytestmark = pytest.mark.backend

BUNDLE = b"__CLANG_OFFLOAD_BUNDLE__"
INSTRUCTION = re.compile(r"(?m)^\t(\S.*?) *// ([0-9A-F]+):")
RESTORES_LANES = re.compile(r"s_or_b(32|64) exec(_lo)?, exec")
SCALAR = re.compile(r"v_(read|write)lane|s_(?!.*(exec|branch|endpgm|setpc))")
MOVES_ASIDE = re.compile(r"v_accvgpr_write|scratch_store")


def lost_lanes(listing):
    """Where a branch joins, and a register is put aside before the other lanes are back."""
    rows = [(text, int(address, 16)) for text, address in INSTRUCTION.findall(listing)]
    places = {address: place for place, (_, address) in enumerate(rows)}
    for text, address in rows:
        if text.startswith("s_cbranch_execz"):
            (words,) = struct.unpack("h", struct.pack("H", int(text.split()[1])))
            join = places[address + 4 + 4 * words]
            ahead = (text for text, _ in rows[join : join + 200] if not SCALAR.match(text))
            first = next(ahead, "")
            after = next(itertools.dropwhile(MOVES_ASIDE.match, ahead), "")
            if MOVES_ASIDE.match(first) and RESTORES_LANES.match(after):
                yield rows[join][1]


def code_objects(library):
    for start in (found.start() for found in re.finditer(BUNDLE, library)):
        entry = start + len(BUNDLE) + 8
        for _ in range(*struct.unpack_from("Q", library, entry - 8)):
            offset, size, length = struct.unpack_from("QQQ", library, entry)
            entry += 24 + length
            if size:
                yield library[start + offset : start + offset + size]


def test_the_fault_is_recognised():
    code = ["s_cbranch_execz 1", "v_mov_b32 v9, 0", "v_writelane_b32 v46, s30, 19"]
    fault, restore = "v_accvgpr_write_b32 a1, v9", "s_or_b64 exec, exec, s[0:1]"
    for end, expected in ([fault, restore], [8]), ([restore, fault], []):
        listing = "".join(f"\t{text} // {4 * i:X}: 0\n" for i, text in enumerate(code + end))
        assert [*lost_lanes(listing)] == expected


def test_no_register_is_put_aside_while_lanes_are_off(tmp_path):
    objects = [
        o for path in built.libraries("rocm").values() for o in code_objects(path.read_bytes())
    ]
    assert len(objects) > 10
    for contents in objects:
        (tmp_path / "code").write_bytes(contents)
        command = [toolchain.compilers("rocm") / "bin" / "llvm-objdump", "-d", tmp_path / "code"]
        assert not [*lost_lanes(subprocess.check_output(command, text=True))]
