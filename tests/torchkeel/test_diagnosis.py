"""`python -m torchkeel`."""

import dataclasses
import json
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from processes import run_python
from torchkeel import _loader
from torchkeel._core import native
from torchkeel._diagnosis import doctor, selftest


def test_doctor_shows_torch_each_backend_and_the_path(monkeypatch):
    monkeypatch.setenv("TORCHKEEL_CPU", "portable")
    text = "\n".join(doctor.describe(doctor.examine()))
    for part in (torch.__version__, "cpu        in use", "  receipt  ", "path portable", "\ncuda "):
        assert part in text


def test_doctor_loads_lazy_libraries_only_when_asked(any_device):
    assert "linalg: not tried" in "\n".join(doctor.describe(doctor.examine()))
    report = doctor.examine(load=True)
    ((lazy,),) = (entry["lazy"] for entry in report["backends"] if entry["name"] == any_device)
    assert lazy["error"] is None
    assert lazy["path"] in Path("/proc/self/maps").read_text()
    state = f"loaded from {lazy['path']}" if lazy["path"] else "linked in"
    assert f"  lazy     linalg: {state}" in doctor.describe(report)


@pytest.mark.parametrize(
    ("backend", "device", "name"),
    [("rocm", "cuda:0", "MI300X, gfx942:xnack-"), ("xpu", "xpu:0", "Arc A770")],
)
def test_doctor_lists_a_gpu_under_its_own_backend(monkeypatch, backend, device, name):
    gpu = SimpleNamespace(name="MI300X", gcnArchName="gfx942:xnack-")
    monkeypatch.setattr(torch.version, "hip", "7.1.0" if backend == "rocm" else None)
    for kind in ("cuda", "xpu"):
        module, present = getattr(torch, kind), device.startswith(kind)
        monkeypatch.setattr(module, "is_available", lambda present=present: present)
        monkeypatch.setattr(module, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda index: gpu)
    monkeypatch.setattr(torch.xpu, "get_device_name", lambda index: "Arc A770")
    for absent in ("cuda", "rocm", "xpu"):
        monkeypatch.setitem(native.BACKENDS, absent, _loader.Backend(absent, "it is not here"))
    report = doctor.examine()
    found = [
        (b["name"], d["device"], d["name"]) for b in report["backends"][1:] for d in b["devices"]
    ]
    assert (found, report["ok"]) == ([(backend, device, name)], False)


def test_selftest_leaves_out_float64_on_a_gpu_without_it(monkeypatch):
    monkeypatch.setattr(torch.xpu, "get_device_properties", lambda _: SimpleNamespace(has_fp64=0))
    monkeypatch.setattr(selftest, "_check", lambda case, device, dtype: dtype)
    libraries = [{"receipt": {"families": ["linalg"]}}]
    backend = {"libraries": libraries, "devices": [{"device": "xpu:0", "path": "portable"}]}
    assert set(selftest.run({"backends": [backend]})) == {torch.float32}


def test_doctor_reports_a_bad_setting(monkeypatch):
    monkeypatch.setenv("TORCHKEEL_CPU", "fastest")
    report = doctor.examine()
    assert not report["ok"]
    assert "can't be used: TORCHKEEL_CPU is 'fastest'" in "\n".join(doctor.describe(report))


def test_selftest_covers_every_op_on_every_device(any_device):
    result = run_python("-m", "torchkeel", "selftest", "--json")
    checks = json.loads(result.stdout)["checks"]
    assert [check for check in checks if check["error"]] == []
    ran = {check["op"].split(",")[0] for check in checks if check["device"].startswith(any_device)}
    assert ran >= {"grouped_mm", "grouped_bmm", "grouped_outer", "flash_attn_func", "paged prefill"}
    assert ran >= {"linalg.eigh", "linalg.cholesky", "linalg.solve"}


@pytest.mark.parametrize("factor", [1.1, torch.nan])
def test_selftest_catches_a_wrong_result(monkeypatch, factor):
    right = next(selftest.cases(["grouped_gemm"]))
    wrong = dataclasses.replace(right, op=lambda *inputs: right.op(*inputs) * factor)
    monkeypatch.setattr(selftest, "cases", lambda families: [wrong])
    checks = selftest.run(doctor.examine())
    assert len(checks) >= 4
    assert all("off by" in check["error"] for check in checks)
    assert selftest.describe(checks)[0].startswith("FAIL")
