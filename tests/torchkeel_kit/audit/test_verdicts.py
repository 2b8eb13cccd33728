"""Where a library loads, and why not."""

import hashlib
import json
import zipfile

import pytest

from torchkeel_kit import releases

from . import builders as make
from .builders import CPP_2_9_TO_2_14, CPP_ALWAYS, SHIM_2_10, SHIM_2_13, TORCH, library, stable
from .running import audit, keel, since

ALL = releases.minors()


@pytest.fixture
def of(tmp_path):
    """Audits a wheel of one library, or of several files."""

    def run(files, *requires, **options):
        files = files if isinstance(files, dict) else {"ext/libk.so": files}
        return audit(make.wheel(tmp_path, files, requires or ["torch>=2.9"], **options))

    return run


def test_a_clean_wheel_has_the_documented_json(tmp_path):
    path = make.wheel(tmp_path, {"ext/libk.so": stable(SHIM_2_10)}, ["torch>=2.10"])
    result = keel("audit", path, "--json")
    assert (result.status, result.err, json.loads(result.out)["schema"]) == (0, "", 1)
    (report,) = result.artifacts
    assert report["sha256"] == hashlib.sha256(path.read_bytes()).hexdigest()
    assert (report["file"], report["stable_abi"], report["findings"]) == (str(path), True, [])
    assert list(report["torch"]) == [releases.release(minor).version for minor in ALL]
    assert report["torch"]["2.10.0"] == {"loads": True, "reason": None}
    assert report["torch"]["2.9.1"] == {
        "loads": False,
        "reason": f"needs {SHIM_2_10}, which torch added in 2.10 (ext/libk.so)",
    }
    wanted = {"path": "ext/libk.so", "stable_abi": True, "min_torch": "2.10", "gpu_targets": []}
    assert wanted.items() <= report["libraries"][0].items()


def test_every_container_gives_the_same_verdict(tmp_path):
    binary = stable(SHIM_2_13)
    wheel = make.wheel(tmp_path, {"ext/libk.so": binary})
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(tmp_path / "unpacked")
    files = {"site-packages/ext/libk.so": binary}
    packages = [make.conda(tmp_path, files, suffix=suffix) for suffix in (".conda", ".tar.bz2")]
    renamed = make.conda(tmp_path, files, name="other").rename(tmp_path / "download (1).conda")
    for path in (wheel, *packages, renamed, tmp_path / "unpacked"):
        found = audit(path)
        assert (found.on(True), found.status) == (since("2.13"), 1), path
    for path in (tmp_path / "unpacked/ext", tmp_path / "unpacked/ext/libk.so"):
        found = audit(path)
        assert (found.on(True), found.status, found.codes) == (since("2.13"), 0, {}), path


def test_the_newest_shim_decides_the_range(of):
    found = of(stable(SHIM_2_10, SHIM_2_13), "torch>=2.11")
    assert (found.status, found.report["min_torch"]) == (1, "2.13")
    assert f"{SHIM_2_13}, which torch added in 2.13" in found.reason("2.9")
    assert found.message("declared-range-too-wide").endswith("2.11, 2.12. Declare torch>=2.13.")


def test_a_weak_symbol_is_not_needed(of):
    code = f"extern void {SHIM_2_13}(void) __attribute__((weak)); void *maybe = {SHIM_2_13};"
    assert of(stable(code=code)).on(True) == ALL


@pytest.mark.parametrize(
    ("runtime", "loads", "wanted"),
    [
        ("libcudart.so.12", ["2.9", "2.10"], "torch>=2.9,<2.11"),
        ("libcudart.so.13", since("2.11"), "torch>=2.11"),
    ],
)
def test_a_shared_cuda_runtime_ties_it_to_one_major(of, runtime, loads, wanted):
    found = of(stable(needs=(runtime,)))
    assert (found.on(True), found.report["range_to_declare"]) == (loads, wanted)
    assert f"needs {runtime}; this torch brings libcudart.so.1" in found.reason(found.on(False)[0])


def test_a_runtime_from_its_own_dependency_is_unknown(of):
    found = of(stable(needs=("libcudart.so.12",)), "torch>=2.9", "nvidia-cuda-runtime-cu12")
    assert (found.on(None), found.status) == (since("2.11"), 0)


def test_a_vendor_symbol_and_its_version_must_exist(of):
    def needing(version, symbol):
        return of(stable(versions=(("libcudart.so.12", version, symbol),)))

    assert needing("libcudart.so.12", "cudaMalloc").on(True) == ["2.9", "2.10"]
    assert "needs cudaNovel, which" in needing("libcudart.so.12", "cudaNovel").reason("2.10")
    assert "needs version NOVEL of" in needing("NOVEL", "cudaMalloc").reason("2.10")


def test_a_library_that_torch_installs_but_does_not_load_needs_an_rpath(of):
    needs = ("libtorch_cuda_linalg.so",)
    assert "installs but doesn't load" in of(stable(needs=needs)).reason("2.10")
    assert of(stable(needs=needs, flags=("-Wl,-rpath,$ORIGIN/../torch/lib",))).on(True) == ALL


def test_torch_serves_only_a_library_that_links_it(of):
    found = of(library((SHIM_2_10,)))
    assert (found.on(False), found.report["stable_abi"]) == (ALL, True)
    assert "doesn't link libtorch_cpu.so" in found.reason("2.16")
    assert of(library((SHIM_2_10,), ("libtorch.so",))).on(True) == since("2.10")


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("libk.so", bytes),
        ("libk.so.1", bytes),
        ("kernels.bin", bytes),
        ("libk.so", make.without_section_headers),
    ],
)
def test_an_unstable_library_is_found_however_it_is_dressed(of, name, change):
    binary = change(library((CPP_ALWAYS, CPP_2_9_TO_2_14), TORCH))
    found = of({f"ext/{name}": binary}, "torch==2.10.0")
    assert (found.report["stable_abi"], found.codes) == (False, {"unstable-abi": "warning"})
    assert found.report["symbols_resolve_on"] == found.on(True) == since("2.9", "2.14")
    assert "only torch 2.9 to 2.14 exports" in found.reason("2.15")


@pytest.mark.parametrize("style", ["gnu", "sysv"])
def test_a_library_that_exports_nothing_still_shows_its_imports(of, style):
    binary = library((CPP_ALWAYS,), TORCH, (), flags=(f"-Wl,--hash-style={style}",))
    assert of(make.without_section_headers(binary)).report["stable_abi"] is False


def test_a_c_symbol_that_torch_happens_to_export_is_not_stable(of):
    assert of(stable("mz_zip_reader_end")).report["stable_abi"] is False


def test_a_shim_newer_than_the_data_is_never_a_pass(of):
    found = of(stable("aoti_torch_from_the_future"))
    assert (found.on(False), found.report["min_torch"], found.status) == (ALL, None, 1)
    assert found.codes == {"loads-nowhere": "error", "unknown-shim": "error"}


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"needs": ("libfoo.so.3",)}, "libfoo.so.3 from the host"),
        ({"needs": ("libcuda.so.1",)}, "GPU driver"),
        ({"code": "extern int mystery; int *p = &mystery;"}, "nothing known to keel defines"),
    ],
)
def test_what_the_data_lacks_is_unknown(of, options, cause):
    found = of(stable(**options))
    assert (found.on(None), found.codes) == (ALL, {"undecided": "warning"})
    assert cause in found.reason("2.16")


def test_an_unversioned_symbol_of_the_hosts_libraries_resolves(of):
    assert of(library(("dlsym", "_Znwm"), TORCH, flags=("-nostdlib",))).on(True) == ALL


def test_its_own_undefined_function_fails(of):
    assert "nothing that it links defines" in of(stable("_ZN3ext6kernelEv")).reason("2.16")


def test_aarch64_is_judged_by_its_own_torch(of):
    def on_arm(binary):
        return of(make.for_aarch64(binary), tag="py3-none-manylinux_2_28_aarch64")

    assert on_arm(stable(SHIM_2_13)).on(True) == since("2.13")
    # Only the build for x86-64 has MKL.
    assert (
        of(stable("mkl_get_max_threads")).on(True),
        on_arm(stable("mkl_get_max_threads")).on(False),
    ) == (ALL, ALL)


def test_another_architecture_is_unknown_but_still_gets_its_minimum(of):
    found = of(make.for_ppc64le(stable(SHIM_2_13)), tag="py3-none-manylinux_2_28_ppc64le")
    assert (found.on(True), found.report["libraries"][0]["min_torch"]) == ([], "2.13")
    assert found.report["min_torch"] == "2.13"
    assert found.on(None) == ALL


def test_a_rocm_library_is_not_blamed_for_pypis_build(of):
    found = of(stable(needs=("libtorch_hip.so",)))
    assert (found.on(False), found.codes) == (ALL, {"other-torch-build": "warning"})


def test_cuda_on_aarch64_is_not_blamed_where_pypis_torch_is_for_the_cpu(of):
    binary = make.for_aarch64(stable(needs=("libtorch_cuda.so",)))
    found = of(binary, "torch>=2.10", tag="py3-none-manylinux_2_28_aarch64")
    assert (found.on(True), found.codes) == (since("2.11"), {"other-torch-build": "warning"})


@pytest.mark.parametrize(
    ("needs", "shim"),
    [("libtorch_hip.so", SHIM_2_10), ("libtorch_xpu.so", "aoti_torch_get_current_sycl_queue")],
)
def test_the_range_of_a_library_for_another_build_is_still_judged(of, needs, shim):
    binary = stable(SHIM_2_13, shim, needs=(needs,))
    honest, wide = of(binary, "torch>=2.13"), of(binary, "torch>=2.10")
    assert (honest.report["min_torch"], honest.codes) == ("2.13", {"other-torch-build": "warning"})
    assert "2.10 to 2.12. Declare torch>=2.13." in wide.message("declared-range-too-wide")


def test_no_torch_means_null(of):
    found = of(library(), "numpy")
    assert (found.report["stable_abi"], found.on(True), found.codes) == (None, ALL, {})


def test_siblings_may_rely_on_being_loaded_in_order(of):
    core = stable(SHIM_2_13, defines=("helper",), soname="libcore.so")
    for user in (library(("helper",), ("libcore.so",)), library(("helper",))):
        found = of({"ext/libcore.so": core, "ext/libops.so": user}, "torch>=2.13")
        assert (found.on(True), found.codes) == (since("2.13"), {})


def test_a_renamed_runtime_does_not_serve_the_original_name(of):
    files = {
        "ext/libk.so": stable(needs=("libcudart.so.12",)),
        "ext.libs/libcudart.0a1b.so.12": library(soname="libcudart.so.12"),
    }
    assert of(files).on(True) == ["2.9", "2.10"]


def test_one_of_several_builds_suffices_but_unrelated_libraries_must_all_load(of):
    builds = [stable(needs=(f"libcudart.so.{major}",)) for major in (12, 13)]
    found = of({"ext/libk_cuda12.so": builds[0], "ext/libk_cuda13.so": builds[1]})
    assert (found.on(True), found.codes) == (ALL, {})
    assert of({"ext/liba.so": builds[0], "ext/libb.so": builds[1]}).on(False) == ALL
    numbered = {"ext/conv2.so": stable(), "ext/conv3.so": stable(SHIM_2_13)}
    assert of(numbered).on(True) == since("2.13")
    by_device = {"ext/k_cpu.so": stable(), "ext/k_cuda.so": builds[0]}
    assert of(by_device).on(True) == ["2.9", "2.10"]


def test_a_backend_takes_the_range_and_libraries_of_its_base(tmp_path):
    core = stable(SHIM_2_10, defines=("helper",), soname="libcore.so")
    base = make.wheel(tmp_path, {"ext/libcore.so": core}, ["torch>=2.10"])
    files = {"ext_cuda/libk.so": stable("helper", needs=("libcore.so",))}
    backend = make.wheel(tmp_path, files, ["ext==1.0"], name="ext-cuda")
    together = audit(backend, base)
    assert (together.on(True), together.codes) == (since("2.10"), {})
    assert audit(backend).on(None) == ALL


def test_the_grid_reads_at_a_glance(tmp_path):
    path = make.wheel(tmp_path, {"ext/libk.so": stable(SHIM_2_10, needs=("libcudart.so.12",))})
    lines = [line.split() for line in keel("audit", path).out.splitlines()]
    assert lines[1] == ["torch", *ALL]
    assert lines[2] == ["loads", "NO", "yes", *["NO"] * (len(ALL) - 2)]
    assert ["2.11", "to", f"{ALL[-1]}:", "needs", "libcudart.so.12;"] in [w[:5] for w in lines]
