"""What each SPIR-V image in the XPU wheel asks of a GPU, which the CPU device can't show."""

import re
import struct
import subprocess
from dataclasses import dataclass

import pytest

import built
from torchkeel_kit.build import toolchain

pytestmark = pytest.mark.backend

# From the SPIR-V specification: the magic number, the opcodes that open a module, and operands.
MAGIC = struct.pack("<I", 0x07230203)
EXTENSION, IMPORT, MEMORY_MODEL, ENTRY_POINT, EXECUTION_MODE, CAPABILITY = 10, 11, 14, 15, 16, 17
FLOAT64, SUBGROUP_SIZE = 10, 35


@dataclass
class Image:
    kernels: list
    needs_fp64: bool
    needs_assembly: bool
    sub_group_sizes: set


def read_image(data, at):
    found = {
        op: [] for op in (EXTENSION, IMPORT, MEMORY_MODEL, ENTRY_POINT, EXECUTION_MODE, CAPABILITY)
    }
    while (head := struct.unpack_from("<HH", data, at))[0] in found:
        found[head[0]].append(data[at + 4 : at + 4 * head[1]])
        at += 4 * head[1]
    modes = [struct.unpack(f"<{len(mode) // 4}I", mode)[1:] for mode in found[EXECUTION_MODE]]
    return Image(
        [entry[8:].split(b"\0")[0].decode() for entry in found[ENTRY_POINT]],
        struct.pack("<I", FLOAT64) in found[CAPABILITY],
        any(b"inline_assembly" in name for name in found[EXTENSION]),
        {mode[1] for mode in modes if mode[0] == SUBGROUP_SIZE},
    )


def demangled(name):
    (tool,) = toolchain.compilers("xpu").glob("bin/*-c++filt")
    return subprocess.check_output([tool, "--no-recurse-limit", name], text=True)


@pytest.fixture(scope="module", params=["ops", "linalg", "xe"])
def library(request):
    return built.libraries("xpu")[request.param].read_bytes()


@pytest.fixture(scope="module")
def images(library):
    """Those of our kernels, by name. The others are SYCL's own."""
    every = [read_image(library, match.start() + 20) for match in re.finditer(MAGIC, library)]
    ours = [image for image in every if any("torchkeel" in name for name in image.kernels)]
    assert {len(image.kernels) for image in ours} == {1}
    return {demangled(image.kernels[0]): image for image in ours}


def test_only_a_kernel_for_doubles_needs_fp64(images):
    assert {name for name, image in images.items() if image.needs_fp64} == {
        name for name in images if re.search(r"\bdouble\b", name)
    }


def test_every_kernel_has_sub_groups_of_16(images):
    assert {tuple(image.sub_group_sizes) for image in images.values()} == {(16,)}


def test_only_kernels_with_many_registers_have_xe_instructions(images):
    assert {name for name, image in images.items() if image.needs_assembly} == {
        name for name in images if "ManyRegisters" in name
    }


def test_the_driver_is_told_to_divide_exactly(library):
    assert b"-foffload-fp32-prec-div" in library
    assert b"-foffload-fp32-prec-sqrt" in library


def test_the_driver_is_told_to_address_tensors_past_4_gb(library):
    assert b"-ze-intel-greater-than-4GB-buffer-required" in library
