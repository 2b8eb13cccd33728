"""Wheels for aarch64, cross-compiled and run under qemu."""

import json
import shlex
import zlib

import pytest
from elftools.elf.elffile import ELFFile

from beside_torch import passed_cell
from dependent import NEEDS, USES, bill_of, dependent_project, parts_of, unpacked
from processes import run_python
from projects import REPOSITORY
from torchkeel_kit.cli import main

pytestmark = [pytest.mark.network, pytest.mark.backend]

# qemu's Neoverse N1 lacks the bf16 instructions, and raises SIGILL at one.
WITHOUT_BF16 = """
import torch, torchkeel
x = torch.ones(1, 40, 2, 32).bfloat16()
assert torchkeel.attention(x, x, x).equal(x)
assert torchkeel.grouped_mm(x[0, :, 0], x[:, :32, 0], offs=torch.tensor([40])).eq(32).all()
print("path", torch.ops.torchkeel._path(x))
"""
KERNELS = (
    *("attention/test_attention_values.py", "attention/test_attention_masks.py"),
    *("attention/test_attention_cache.py", "grouped/test_values.py", "grouped/test_gradients.py"),
    *("attention/test_attention_bytes.py", "attention/test_attention_step.py"),
    *("grouped/test_bytes.py", "linalg/test_values.py"),
    *("attention/test_attention_passes.py", "grouped/test_few_rows.py"),
)


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    out = tmp_path_factory.mktemp("aarch64")
    assert main(["build", str(REPOSITORY), "--arch", "aarch64", "--out", str(out)]) == 0
    return next(out.glob("*-manylinux_2_28_aarch64.whl"))


def emulated(wheels, command, *requires, torch="oldest"):
    """What the command printed."""
    cell = passed_cell(wheels, command, *requires, torch=torch, timeout=30000)
    assert cell["emulated"] == "aarch64"
    return cell["steps"][-1]["output"]


def test_it_passes_its_selftest_and_takes_the_path_that_the_cpu_has(wheel):
    lesser = f"QEMU_CPU=neoverse-n1 python -c {shlex.quote(WITHOUT_BF16)}"
    output = emulated([wheel], f"python -m torchkeel selftest && {lesser}")
    assert "neon_bf16" in output
    assert output.endswith("path neon\n")


def test_the_audit_finds_nothing(wheel, capfd):
    capfd.readouterr()
    assert main(["audit", "--json", str(wheel)]) == 0
    (report,) = json.loads(capfd.readouterr().out)["artifacts"]
    assert report["findings"] == []
    assert [release["loads"] for release in report["torch"].values()] == [False, *[True] * 7]


def test_its_libraries_suit_pages_of_64_kb(wheel, tmp_path):
    libraries = [*unpacked(wheel, tmp_path).rglob("*.so")]
    assert len(libraries) == 2
    for library in libraries:
        with library.open("rb") as file:
            segments = [*ELFFile(file).iter_segments()]
        assert {s["p_align"] for s in segments if s["p_type"] == "PT_LOAD"} == {1 << 16}
        (relro,) = (s for s in segments if s["p_type"] == "PT_GNU_RELRO")
        assert (relro["p_vaddr"] + relro["p_memsz"]) % (1 << 16) == 0


@pytest.mark.parametrize(
    ("options", "message"),
    [(["--backend", "rocm"], "Build for x86_64"), (["--format", "conda"], "or build a wheel")],
)
def test_what_cannot_be_cross_compiled_says_so(tmp_path, capfd, options, message):
    assert main(["build", str(REPOSITORY), "--arch=aarch64", f"--out={tmp_path}", *options]) == 2
    assert message in capfd.readouterr().err


@pytest.mark.slow
def test_the_cuda_wheel_links_that_cpus_runtime(tmp_path, capfd):
    options = ["--arch=aarch64", "--backend=cuda", "--receipt=ci", f"--out={tmp_path}"]
    assert main(["build", str(REPOSITORY), *options]) == 0
    (made,) = tmp_path.glob("*-manylinux_2_28_aarch64.whl")
    capfd.readouterr()
    assert main(["audit", "--json", str(made)]) == 0
    (report,) = json.loads(capfd.readouterr().out)["artifacts"]
    # PyPI's torch 2.10 for aarch64 has no CUDA.
    assert [finding["code"] for finding in report["findings"]] == ["other-torch-build"]
    assert [release["loads"] for release in report["torch"].values()] == [False] * 2 + [True] * 6
    assert [library["gpu_targets"] for library in report["libraries"]] == [["sm_90a"]] * 2
    parts = parts_of(bill_of(unpacked(made, tmp_path / "site")))
    assert "licenses" in parts["nvidia-cuda-runtime-cu12"]
    assert not {"cuda-cudart-static_linux-64", "libstdcxx-devel_linux-64"} & {*parts}


@pytest.mark.slow
def test_the_model_of_its_inner_loops_finds_each_of_them(wheel):
    done = run_python(REPOSITORY / "benchmarks" / "modelled.py", wheel)
    shares = [int(line.split()[-1].rstrip("%")) for line in done.stdout.splitlines()]
    assert len(shares) == 5, done.stderr
    assert all(80 <= share <= 100 for share in shares)


@pytest.mark.slow
@pytest.mark.parametrize("torch", ["oldest", "newest"])
def test_the_kernels_on_every_path(wheel, torch):
    files = shlex.join(str(REPOSITORY / "tests" / "torchkeel" / name) for name in KERNELS)
    command = f"OMP_NUM_THREADS=2 python -m pytest -q -p no:cacheprovider {files}"
    assert " passed" in emulated([wheel], command, "pytest", "hypothesis", torch=torch)


@pytest.mark.slow
def test_a_new_project_and_a_port_with_other_peoples_libraries(tmp_path):
    # The two that are linked, and so differ by architecture. Not every mirror has xxhash for it.
    needs = [name for name in NEEDS if name != "xxhash"]
    uses = USES.replace("#include <xxhash.h>", "").replace("XXH32(again, 3, 0)", "again[2]")
    sums = str([ord("c"), zlib.crc32(b"abc")])
    project, port = dependent_project(tmp_path / "sums", needs, uses), tmp_path / "tiny"
    port.mkdir()
    binding = '#include <torch/extension.h>\nPYBIND11_MODULE(tiny, m) { m.def("sums", &sums); }\n'
    (port / "a.cpp").write_text(uses + binding)
    (port / "setup.py").write_text(
        "import platform, setuptools, torch.utils.cpp_extension as cpp\n"
        "flags = ['-mavx2'] if platform.machine() == 'x86_64' else []\n"
        "own = cpp.CppExtension('tiny', ['a.cpp'], libraries=['zstd', ':libz.a'],"
        " extra_compile_args=flags)\n"
        "setuptools.setup(name='tiny', version='1', ext_modules=[own],"
        " cmdclass={'build_ext': cpp.BuildExtension})\n"
    )
    options = ["--arch", "aarch64", "--out", str(tmp_path / "dist")]
    assert main(["build", str(project), *options]) == 0
    assert main(["port", str(port), *options, *(f"--host-requires={n}" for n in needs)]) == 0
    for name, call in {"sums": "torch.ops.sums.sums()", "tiny": "tiny.sums()"}.items():
        wheels = [*tmp_path.glob(f"dist/{name}-*.whl")]
        assert sums in emulated(wheels, f"python -c 'import torch, {name}; print({call})'")
