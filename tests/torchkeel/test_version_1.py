"""What release 0.1.0 wrote is still read, and what it reported is still reported."""

import json
from pathlib import Path

import pytest

import torchkeel
from processes import copy_package, run_python

pytestmark = pytest.mark.lengthy

MANIFEST = json.loads((Path(__file__).parent / "version_1" / "manifest.json").read_text())
TEXT = str | None
PATHS = {"portable": {"status": str, "on": str}}
LIBRARY = {
    **dict.fromkeys(("name", "library", "version", "backend", "torch_min"), str),
    "schema": int,
    "runtime": dict | None,
    "gpu_targets": list,
    "receipt": {"name": str, "families": [str], "units": [str]},
    "paths": PATHS,
    "compilers": [str],
    "headers": {"torch": {"version": TEXT, "origin": str, "sha256": str}},
}
BACKEND = {
    "name": str,
    "in_use": bool,
    "reason": TEXT,
    "install": TEXT,
    "libraries": [LIBRARY],
    "paths": PATHS,
    "devices": [{"device": str, "name": str, "path": TEXT, "error": TEXT}],
    "lazy": [{"name": str, "path": TEXT, "error": TEXT}],
}
DOCTOR = {
    "ok": bool,
    "torchkeel": {"version": str, "folder": str},
    "torch": {"version": str, "cuda": TEXT, "hip": TEXT, "xpu": TEXT},
    "python": str,
    "platform": str,
    "environment": dict,
    "backends": [BACKEND],
}
CHECK = {"op": str, "device": str, "dtype": str, "distance": float | None, "error": TEXT}


def check(value, shape, where):
    """More fields may be there. A list's first item stands for the rest."""
    if isinstance(shape, dict):
        for key, inner in shape.items():
            assert key in value, f"{where} has no {key}"
            check(value[key], inner, f"{where}.{key}")
    elif isinstance(shape, list):
        check(value[0], shape[0], f"{where}[0]")
    else:
        assert isinstance(value, shape), where


@pytest.mark.parametrize(
    ("command", "shape"), [("doctor", DOCTOR), ("selftest", {**DOCTOR, "checks": [CHECK]})]
)
def test_a_report_keeps_its_fields(command, shape):
    report = json.loads(run_python("-m", "torchkeel", command, "--json").stdout)
    assert report["schema"] == 1
    assert [backend["name"] for backend in report["backends"]] == ["cpu", "cuda", "rocm", "xpu"]
    check(report, shape, command)


def test_a_manifest_opens_whole(tmp_path):
    # A manifest is of one version of its package, so that field alone is today's.
    manifest = {**MANIFEST, "version": torchkeel.__version__}
    (path,) = (copy_package(tmp_path) / "lib" / "cpu").glob("*.json")
    path.write_text(json.dumps(manifest))
    doctor = run_python("-m", "torchkeel", "doctor", "--json", path=[tmp_path])
    cpu = json.loads(doctor.stdout)["backends"][0]
    assert (doctor.returncode, cpu["in_use"], cpu["libraries"]) == (0, True, [manifest])
