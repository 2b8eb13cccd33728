"""Which backends the loader takes beside which torch, and what it says of the others."""

import json
import shutil
import sys
from pathlib import Path

import pytest
import torch

from processes import INSTALLED, edit_manifest
from torchkeel import _loader

# Those of cpu and cuda are as the first release wrote them, with no runtime and no paths.
MANIFESTS = {
    "cpu": {},
    "cuda": {},
    "rocm": {"runtime": {"name": "HIP", "major": 7, "library": "libdemo_hip.so.7"}},
    "xpu": {"runtime": {"name": "oneAPI", "major": 2025, "library": "libdemo_sycl.so.8"}},
}


@pytest.fixture
def site(tmp_path, monkeypatch):
    """A package `demo` 1.0 and its GPU backends, whose libraries load and do nothing."""
    maps = Path("/proc/self/maps").read_text().splitlines()
    library = next(line.split()[-1] for line in maps if "/libm.so" in line or "/libm-" in line)
    for backend, more in MANIFESTS.items():
        folder = tmp_path / ("demo" if backend == "cpu" else f"demo_{backend}") / "lib" / backend
        folder.mkdir(parents=True)
        (folder / "libops.so").symlink_to(library)
        manifest = {"schema": 1, "library": "libops.so", "version": "1.0", "torch_min": "2.10"}
        (folder / "libops.json").write_text(json.dumps({**manifest, **more}))
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "_keel_packages", {})
    pretend(monkeypatch, "2.11.0+cu130", cuda="13.0")
    return tmp_path


def pretend(monkeypatch, version, cuda=None, hip=None, xpu=None):
    monkeypatch.setattr(torch, "__version__", version)
    monkeypatch.setattr(torch.version, "cuda", cuda)
    monkeypatch.setattr(torch.version, "hip", hip)
    monkeypatch.setattr(torch.version, "xpu", xpu)


def load(site):
    return _loader.Package("demo", "1.0", site / "demo").load(MANIFESTS)


@pytest.mark.parametrize(
    ("version", "runtime", "refusal"),
    [
        ("2.10.0+cu128", {"cuda": "12.8"}, None),
        ("2.16.0+cu132", {"cuda": "13.2"}, None),
        ("2.17.0a0+git1234567", {"cuda": "13.0"}, None),
        ("3.0.0", {"cuda": "14.0"}, None),
        ("2.13.0+cpu", {}, "torch 2.13.0+cpu was built without CUDA"),
        ("2.12.0+rocm7.1", {"hip": "7.1"}, "torch 2.12.0+rocm7.1 was built for ROCm 7.1"),
        (
            "2.10.0",
            {"cuda": "11.8"},
            "torch 2.10.0 was built for CUDA 11.8, and the cuda backend needs 12 or later",
        ),
    ],
)
def test_the_runtime_of_torch_decides(site, monkeypatch, version, runtime, refusal):
    pretend(monkeypatch, version, **runtime)
    backends = load(site)
    assert (backends["cpu"].reason, backends["cuda"].reason) == (None, refusal)


@pytest.mark.parametrize(
    ("runtime", "own"),
    [
        ({}, []),
        ({"cuda": "13.0"}, ["cuda"]),
        ({"hip": "7.1.25424-4179531dcd"}, ["rocm"]),
        ({"xpu": "20250301"}, ["xpu"]),
    ],
)
def test_each_torch_takes_only_its_own_backend(site, monkeypatch, runtime, own):
    pretend(monkeypatch, "2.12.0", **runtime)
    backends = load(site).values()
    assert [backend.name for backend in backends if backend.reason is None] == ["cpu", *own]
    assert [backend.install for backend in backends] == [None] * 4


def test_a_runtime_of_another_major_is_refused_by_name(site, monkeypatch):
    pretend(monkeypatch, "2.12.0", hip="6.4.1")
    assert load(site)["rocm"].refusal() == (
        "torch 2.12.0 was built for HIP 6.4.1, and the rocm backend for HIP 7 (libdemo_hip.so.7). "
        "Install a torch for HIP 7, or build the backend with HIP 6.4.1."
    )
    pretend(monkeypatch, "2.13.0", xpu="20260000")
    assert "for oneAPI 2026.0, and the xpu backend for oneAPI 2025" in load(site)["xpu"].reason
    pretend(monkeypatch, "2.10.0", cuda="12.8")
    edit_manifest(
        site / "demo_cuda/lib/cuda", runtime={"name": "CUDA", "major": 13, "library": None}
    )
    assert load(site)["cuda"].reason.endswith("CUDA 12.8, and the cuda backend needs 13 or later")


def test_a_later_major_that_kept_the_library_is_accepted(site, monkeypatch):
    pretend(monkeypatch, "2.16.0", hip="10.0.0")
    assert load(site)["rocm"].reason is not None
    edit_manifest(
        site / "demo_rocm/lib/rocm", runtime={"name": "HIP", "major": 7, "library": "libm.so.6"}
    )
    assert load(site)["rocm"].reason is None


@pytest.mark.parametrize(
    "damage",
    [
        {"runtime": "HIP 7"},
        {"runtime": {"name": "HIP", "major": "7", "library": None}},
        {"namespaces": "demo"},
        {"paths": ["portable"]},
        {"paths": {"portable": {"status": "hardware"}}},
    ],
)
def test_a_damaged_runtime_or_path_is_refused(site, damage):
    edit_manifest(site / "demo_cuda/lib/cuda", **damage)
    assert "can't be read" in load(site)["cuda"].reason


def test_an_old_torch_is_told_the_floor(site, monkeypatch):
    pretend(monkeypatch, "2.9.1", cuda="12.8")
    backends = load(site)
    assert backends["cpu"].refusal() == (
        "demo needs torch 2.10 or later, and this is torch 2.9.1. Run: pip install 'torch>=2.10'"
    )
    assert backends["cuda"].reason == "it needs the cpu backend"


def advice(option=""):
    source = "<the folder or page that has its wheel>"
    return f"pip install {option}--no-deps --no-index -f {source} demo-cuda==1.0"


def test_the_command_for_a_missing_backend_names_the_users_own_source(site, monkeypatch):
    shutil.rmtree(site / "demo_cuda")
    assert load(site)["cuda"].install == advice()

    (site / "demo-1.0.dist-info").mkdir()
    origin = {"url": "file:///my%20dist/demo-1.0-py3-none-any.whl"}
    (site / "demo-1.0.dist-info/direct_url.json").write_text(json.dumps(origin))
    assert load(site)["cuda"].install.endswith("--no-index -f '/my dist' demo-cuda==1.0")

    (site / "conda-meta").mkdir()
    origin = {"url": "https://me:secret@example.org/t/token/conda/linux-64/demo-1.0-h0_0.conda"}
    (site / "conda-meta" / "demo-1.0-h0_0.json").write_text(json.dumps(origin))
    monkeypatch.setattr(sys, "prefix", str(site))
    assert load(site)["cuda"].install == "conda install 'https://example.org/conda::demo-cuda=1.0'"

    monkeypatch.setattr(sys, "frozen", True, raising=False)
    assert load(site)["cuda"].install.startswith("pyinstaller --collect-all demo_cuda ")


def test_a_backend_of_another_version(site):
    edit_manifest(site / "demo_cuda/lib/cuda", version="0.9")
    assert load(site)["cuda"].refusal() == (
        f"the cuda backend is version 0.9, but demo is 1.0. Run: {advice()}"
    )


REAL = next(INSTALLED.glob("lib/cpu/*.so")).read_bytes()


@pytest.mark.parametrize(
    ("name", "content", "reason"),
    [
        ("libops.so", None, "No such file"),
        ("libops.so", b"version 1 of a pointer to a large file\n" * 3, "not a shared library"),
        ("libops.so", REAL[: len(REAL) // 2], "cut short"),
        ("libops.so", REAL.replace(b"torch_parallel_for", b"torch_from_tomorow"), "from_tomorow"),
        ("libops.json", b"{", "can't be read"),
        ("libops.json", b"[1]", "can't be read"),
        ("libops.json", b'{"schema": 1}', "can't be read"),
        ("libops.json", b'{"schema": 2}', "format is version 2"),
    ],
    ids=["gone", "text", "cut", "symbol", "not-json", "list", "no-fields", "future"],
)
def test_a_damaged_backend_is_refused_and_the_other_kept(site, name, content, reason):
    path = site / "demo_cuda/lib/cuda" / name
    path.unlink()
    if content is not None:
        path.write_bytes(content)
    backends = load(site)
    assert backends["cpu"].reason is None
    assert reason in backends["cuda"].reason
    assert backends["cuda"].install == advice("--force-reinstall ")
