"""Which backends the loader takes beside which torch, and what it says of the others."""

import json
import shutil
import sys
from pathlib import Path

import pytest
import torch

from processes import INSTALLED, edit_manifest
from torchkeel import _loader


@pytest.fixture
def site(tmp_path, monkeypatch):
    """A package `demo` 1.0 and its CUDA backend, whose libraries load and do nothing."""
    maps = Path("/proc/self/maps").read_text().splitlines()
    library = next(line.split()[-1] for line in maps if "/libm.so" in line or "/libm-" in line)
    for package, backend in [("demo", "cpu"), ("demo_cuda", "cuda")]:
        folder = tmp_path / package / "lib" / backend
        folder.mkdir(parents=True)
        (folder / "libops.so").symlink_to(library)
        manifest = {"schema": 1, "library": "libops.so", "version": "1.0", "torch_min": "2.10"}
        (folder / "libops.json").write_text(json.dumps(manifest))
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "_keel_packages", {})
    pretend(monkeypatch, "2.11.0+cu130", cuda="13.0")
    return tmp_path


def pretend(monkeypatch, version, cuda=None, hip=None):
    monkeypatch.setattr(torch, "__version__", version)
    monkeypatch.setattr(torch.version, "cuda", cuda)
    monkeypatch.setattr(torch.version, "hip", hip)


def load(site):
    return _loader.Package("demo", "1.0", site / "demo").load(["cpu", "cuda"])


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


def test_an_old_torch_is_told_the_floor(site, monkeypatch):
    pretend(monkeypatch, "2.9.1", cuda="12.8")
    backends = load(site)
    assert backends["cpu"].refusal() == (
        "demo needs torch 2.10 or later, and this is torch 2.9.1. Run: pip install 'torch>=2.10'"
    )
    assert backends["cuda"].reason == "it needs the cpu backend"


def test_a_missing_backend_gets_the_install_command(site, monkeypatch):
    shutil.rmtree(site / "demo_cuda")
    assert load(site)["cuda"].install == "pip install demo-cuda==1.0"
    (site / "conda-meta").mkdir()
    (site / "conda-meta" / "demo-1.0-h0_0.json").touch()
    monkeypatch.setattr(sys, "prefix", str(site))
    assert load(site)["cuda"].install == "conda install demo-cuda=1.0"


def test_a_backend_of_another_version(site):
    edit_manifest(site / "demo_cuda/lib/cuda", version="0.9")
    assert load(site)["cuda"].refusal() == (
        "the cuda backend is version 0.9, but demo is 1.0. Run: pip install demo-cuda==1.0"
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
    assert backends["cuda"].install == "pip install --force-reinstall --no-deps demo-cuda==1.0"
