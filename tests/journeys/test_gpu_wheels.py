"""Someone looks into the CUDA, ROCm and XPU wheels, and installs them all at once."""

import json
import re
import shlex
import struct
import subprocess
import sys
import zipfile

import pytest
from uv import find_uv_bin

import built
from processes import output_of
from projects import REPOSITORY, SYSTEM_LIBRARIES, linkage
from shell import sh
from torchkeel import _loader
from torchkeel_kit.artifacts import reader
from torchkeel_kit.build import toolchain
from torchkeel_kit.provenance import sbom
from torchkeel_kit.receipt import catalogue

pytestmark = pytest.mark.backend

PATHS = catalogue.of_project(REPOSITORY).paths
# The device code of the receipt `ci`, and what is left for torch to bring.
EXPECTED = {
    "cuda": (("sm_90a",), {"libtorch_cuda.so"}),
    "rocm": (("gfx942", "gfx1100"), {"libtorch_hip.so", "libamdhip64.so.7"}),
    "xpu": (("spirv",), {"libtorch_xpu.so", "libsycl.so.8"}),
}


@pytest.mark.parametrize("backend", EXPECTED)
def test_a_wheel_has_its_device_code_and_leaves_the_runtime_to_torch(backend):
    targets, brought = EXPECTED[backend]
    wheel, libraries = built.wheel(backend), built.libraries(backend)
    assert wheel.name.endswith("-py3-none-manylinux_2_28_x86_64.whl")
    found = {binary.name: binary.gpu_targets for binary in reader.read(wheel).binaries}
    assert found == {path.name: targets for path in libraries.values()}
    needed, search_paths, _ = zip(*map(linkage, libraries.values()), strict=True)
    assert set().union(*needed) - SYSTEM_LIBRARIES == {"libtorch_cpu.so", *brought}
    assert not any(search_paths)
    manifest = json.loads(libraries["ops"].with_suffix(".json").read_text())
    assert manifest["paths"] == PATHS[backend]
    assert manifest["runtime"]["library"] in (brought if backend != "cuda" else [None])


@pytest.mark.parametrize("backend", EXPECTED)
def test_all_code_in_a_wheel_has_a_known_licence(backend):
    with zipfile.ZipFile(built.wheel(backend)) as wheel:
        [bill] = [name for name in wheel.namelist() if name.endswith(sbom.PLACE)]
        parts = [c for c in json.loads(wheel.read(bill))["components"] if c["type"] == "library"]
    assert "torch-headers" in {part["name"] for part in parts}
    assert [part["name"] for part in parts if "licenses" not in part] == []


def amd_assembly(library, target, folder):
    """Each source file has a bundle, which lists a code object for each of its targets."""
    data, objects = library.read_bytes(), []
    for bundle in re.finditer(b"__CLANG_OFFLOAD_BUNDLE__", data):
        (count,), at = struct.unpack_from("<Q", data, bundle.end()), bundle.end() + 8
        for _ in range(count):
            offset, size, length = struct.unpack_from("<3Q", data, at)
            at += 24 + length
            if data[:at].endswith(target.encode()):
                objects.append(folder / f"{target}-{len(objects)}.o")
                objects[-1].write_bytes(data[bundle.start() + offset :][:size])
    objdump = toolchain.compilers("rocm") / "bin" / "llvm-objdump"
    return subprocess.check_output([objdump, "-d", *objects], text=True)


def test_only_gfx942_has_matrix_instructions_in_gemm_and_attention(tmp_path):
    library = built.libraries("rocm")["ops"]
    functions = re.split(r"\n[0-9a-f]+ <", amd_assembly(library, "gfx942", tmp_path))
    names = [code.partition(">")[0] for code in functions if "\tv_mfma_f32_" in code]
    # Attention's Family is 0 for forward, 1 for batch prefill and 2 for split-KV decoding.
    forward = (f"forward.*FamilyE{family}" for family in range(3))
    for kernel in ("grouped", *forward, "backward"):
        assert any(re.search(rf"rocm\d+{kernel}", name) for name in names), kernel
    wave32 = amd_assembly(library, "gfx1100", tmp_path)
    assert ("s_endpgm" in wave32, "v_mfma" in wave32) == (True, False)


def test_only_the_xe_library_needs_matrix_engines():
    # SYCL-TLA writes the matrix instruction as inline assembly, which SPIR-V holds as text.
    libraries = built.libraries("xpu")
    assert {name for name, path in libraries.items() if b"dpas.bf" in path.read_bytes()} == {"xe"}


def test_all_backends_install_together_and_a_cpu_torch_uses_none(tmp_path):
    wheels = [built.wheel(backend) for backend in EXPECTED]
    files = [name for wheel in wheels for name in reader.read(wheel).files if name[-1] != "/"]
    assert len(files) == len(set(files))
    install = [find_uv_bin(), "pip", "install", "-p", sys.executable, "--no-deps", "--target", "."]
    sh(shlex.join([*install, *map(str, wheels)]), tmp_path)
    code = """
        import json, torch
        torch.version.cuda = torch.version.hip = torch.version.xpu = None
        from torchkeel._diagnosis import doctor
        print(json.dumps([doctor.examine()["backends"], open("/proc/self/maps").read()]))
    """
    backends, maps = json.loads(output_of(code, path=[tmp_path]))
    assert {entry["name"]: entry["paths"] for entry in backends} == {
        name: paths for name, paths in PATHS.items() if name != "cpu-aarch64"
    }
    reasons = [entry["reason"] and entry["reason"].split()[-1] for entry in backends]
    assert reasons == [None, "CUDA", "ROCm", "XPU"]
    assert str(tmp_path) not in maps


def test_the_manual_says_of_each_path_what_the_catalogue_does():
    manual = (REPOSITORY / "docs" / "install.md").read_text()
    rows = re.findall(
        r"^\| `([\w-]+)` \| (`.+`) \| (.+) \|$", manual.split("## What has run")[1], re.M
    )
    said = {(b, name): text for b, names, text in rows for name in re.findall(r"\w+", names)}
    assert said == {
        (backend, name): _loader.describe_path(path)
        for backend, paths in PATHS.items()
        for name, path in paths.items()
    }
