"""The path taken on this CPU, and on emulated ones without AVX-512 or AVX2."""

import sys
from pathlib import Path

import pytest

from processes import output_of

# torch's own dispatch and libraries are not under test, so the results are checked in Python.
CODE = """
    import torch, torchkeel
    print(torch.ops.torchkeel._path(torch.empty(0)))
    offs = torch.tensor([30, 50])
    for dtype in (torch.float16, torch.bfloat16, torch.float32, torch.float64):
        x, w = torch.ones(50, 37, dtype=dtype), torch.ones(2, 37, 37, dtype=dtype)
        for weights in (w, w.mT):
            assert torchkeel.grouped_mm(x, weights, offs=offs).tolist() == [[37] * 37] * 50
        assert torchkeel.grouped_mm(x.T, x, offs=offs)[:, 0, 0].tolist() == [30, 20]
"""


@pytest.mark.lengthy
@pytest.mark.parametrize(
    ("emulator", "path"),
    [
        # valgrind's CPU has AVX2, and raises SIGILL at any instruction of AVX-512.
        pytest.param("valgrind --tool=none", "avx2", id="without AVX-512"),
        pytest.param(
            "qemu-x86_64 -cpu Nehalem", "portable", id="without AVX", marks=pytest.mark.qemu
        ),
    ],
)
def test_an_old_cpu_takes_its_own_path(emulator, path):
    # Under valgrind, the loader doesn't find conda's libraries through Python's own RPATH.
    variables = {"TORCHKEEL_CPU": "amx", "LD_LIBRARY_PATH": f"{sys.prefix}/lib"}
    assert output_of(CODE, prefix=emulator.split(), **variables) == path


def test_this_cpu_takes_the_best_path_that_linux_lists():
    words = set(Path("/proc/cpuinfo").read_text().split())
    needs = {
        "portable": set(),
        "avx2": {"avx2", "fma", "f16c"},
        "avx512": {"avx512f", "avx512bw", "avx512dq", "avx512vl"},
        "avx512_bf16": {"avx512_bf16", "AuthenticAMD"},
    }
    best = [path for path, flags in needs.items() if flags <= words][-1]
    # Linux can list AMX and still refuse it to a process.
    allowed = {best, "amx"} if "amx_bf16" in words else {best}
    assert output_of(CODE, TORCHKEEL_CPU="") in allowed
