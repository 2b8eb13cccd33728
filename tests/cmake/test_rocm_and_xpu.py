"""`keel_add_library` for AMD's and Intel's GPUs, on small projects. Nothing here runs a kernel."""

import json

import pytest

from projects import SYSTEM_LIBRARIES, cmake, linkage, write_project
from torchkeel_kit import vendor
from torchkeel_kit.artifacts import reader
from torchkeel_kit.build import toolchain

pytestmark = pytest.mark.backend

HIP = """
#include <hip/hip_runtime.h>
static __global__ void fill(float* x) { x[threadIdx.x] = expf(x[0]); }
[[gnu::constructor]] static void launch() { fill<<<1, 64>>>(nullptr); }
"""

SYCL = """
#include <sycl/sycl.hpp>
[[gnu::constructor]] static void launch() {
  float* x = nullptr;
  sycl::queue().parallel_for(64, [=](sycl::id<1> i) { x[i] = sycl::exp(x[0]); });
}
"""


@pytest.fixture(autouse=True)
def _the_pinned_compilers(monkeypatch):
    monkeypatch.setenv("ROCM_PATH", "")
    monkeypatch.setenv("CMPLR_ROOT", "")


def project(folder, backend):
    name, source = ("k.hip", HIP) if backend == "rocm" else ("k.cpp", SYCL)
    write_project(folder, f"BACKEND {backend} SOURCES {name}")
    (folder / name).write_text(source)
    return folder


def build(folder, backend, *definitions):
    """The library, and its manifest."""
    variables = {**toolchain.environment(backend), "CCACHE_DISABLE": "1"}
    built, output = cmake(folder, folder / "build", *definitions, **variables)
    assert built, output
    library = folder / "build/site/demo/lib" / backend / "libdemo_ops.so"
    return library, json.loads(library.with_suffix(".json").read_text())


def device_code(library):
    return reader.read(library).libraries[0].gpu_targets


def test_hip_is_compiled_for_the_targets_and_gives_the_same_bytes_anywhere(tmp_path):
    targets = "-DKEEL_ROCM_TARGETS=gfx90a,gfx1100"
    library, manifest = build(project(tmp_path / "one", "rocm"), "rocm", targets)
    assert device_code(library) == ("gfx90a", "gfx1100")
    assert manifest["runtime"] == {"name": "HIP", "major": 7, "library": "libamdhip64.so.7"}
    needed, search_paths, exported = linkage(library)
    assert (needed - SYSTEM_LIBRARIES, search_paths, exported) == ({"libamdhip64.so.7"}, [], [])
    again, _ = build(project(tmp_path / "anöther one", "rocm"), "rocm", targets)
    assert again.read_bytes() == library.read_bytes()


def test_an_installed_rocm_gives_its_compiler_its_headers_and_its_major(tmp_path, monkeypatch):
    pinned, rocm = toolchain.compilers("rocm"), tmp_path / "rocm"
    rocm.mkdir()
    (rocm / "llvm").symlink_to(pinned)
    (rocm / "amdgcn").symlink_to(pinned / "lib" / "amdgcn")
    (rocm / "include").symlink_to(vendor.resolve(vendor.pin("hip"), tmp_path).include)
    monkeypatch.setenv("ROCM_PATH", str(rocm))
    assert toolchain.environment("rocm")["CXX"].startswith(str(rocm))
    library, manifest = build(project(tmp_path, "rocm"), "rocm", "-DKEEL_ROCM_TARGETS=gfx942")
    assert (manifest["runtime"]["major"], manifest["headers"]["hip"]["origin"]) == (6, "folder")
    assert linkage(library)[0] - SYSTEM_LIBRARIES == {"libamdhip64.so.6"}


def test_an_installed_oneapi_compiles_sycl_to_spirv(tmp_path, monkeypatch):
    (tmp_path / "oneapi").symlink_to(toolchain.compilers("xpu"))
    monkeypatch.setenv("CMPLR_ROOT", str(tmp_path / "oneapi"))
    assert toolchain.environment("xpu")["CXX"].startswith(str(tmp_path / "oneapi"))
    library, manifest = build(project(tmp_path, "xpu"), "xpu")
    assert device_code(library) == ("spirv",)
    assert manifest["runtime"] == {"name": "oneAPI", "major": 2025, "library": "libsycl.so.8"}
    needed, search_paths, exported = linkage(library)
    assert (needed - SYSTEM_LIBRARIES, search_paths, exported) == ({"libsycl.so.8"}, [], [])


@pytest.mark.parametrize(
    ("backend", "library", "has_it"),
    [
        ("rocm", "ck", "__has_include(<ck_tile/core.hpp>) + (__cplusplus >= 202002)"),
        ("xpu", "sycl-tla", "__has_include(<cute/tensor.hpp>) + defined(CUTLASS_ENABLE_SYCL)"),
    ],
)
def test_a_vendor_library_touches_only_the_target_that_uses_it(tmp_path, backend, library, has_it):
    second = f"keel_add_library(tuned BACKEND {backend} SOURCES tuned.cpp USES {library}"
    check = f"#if {has_it} != {{}}\n#error wrong flags\n#endif\n"
    # The one that uses it comes first, where whatever leaked would reach the other.
    write_project(tmp_path, f"BACKEND {backend} SOURCES op.cpp", check.format(0))
    (tmp_path / "tuned.cpp").write_text(check.format(2))
    lists = tmp_path / "CMakeLists.txt"
    lists.write_text(lists.read_text().replace("keel_add_", f"{second})\nkeel_add_"))
    plain, manifest = build(tmp_path, backend)
    assert library not in manifest["headers"]
    assert library in json.loads(plain.with_name("libdemo_tuned.json").read_text())["headers"]


@pytest.mark.parametrize(
    ("backend", "compilers", "definition", "message"),
    [
        ("rocm", "cpu", "X=", "needs clang 18 or later as the C++ compiler, and this is GNU 13"),
        ("xpu", "cpu", "X=", "needs oneAPI's icpx 2025.1 or later as the C++ compiler"),
        ("rocm", "rocm", "KEEL_ROCM_DEVICE_LIBRARIES=/", "clang 20.1.8 can't compile HIP for this"),
        ("rocm", "rocm", "KEEL_ROCM_TARGETS=gfx924", "Did you mean 'gfx942'?"),
        ("rocm", "rocm", "KEEL_ROCM_DEVICE_LIBRARIES=", "needs ROCm's device libraries"),
        ("xpu", "xpu", "KEEL_XPU_TARGETS=intel_gpu_pvc -DKEEL_OCLOC=", "needs ocloc"),
    ],
)
def test_what_is_missing_is_named_at_configure_time(
    tmp_path, backend, compilers, definition, message
):
    definitions, variables = f"-D{definition}".split(), toolchain.environment(compilers)
    built, output = cmake(project(tmp_path, backend), tmp_path / "build", *definitions, **variables)
    assert not built
    assert message in output
    assert "Configuring incomplete" in output
