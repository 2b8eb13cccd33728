"""The tests of every backend, on the XPU wheel, with SYCL's CPU device standing in for a GPU.

KEEL_EVERY_CASE=1 adds those that are marked `large`.
"""

from pathlib import Path
from xml.etree import ElementTree

import pytest

import built
import stand_in
from processes import run_python
from projects import REPOSITORY

FAMILIES = ["grouped", "attention", "linalg"]
pytestmark = pytest.mark.backend


def test_the_shared_cases_pass(tmp_path):
    # In one process, because most of the time goes to compiling each kernel at its first launch.
    files = Path(__file__).with_name("device_cases.py"), *(f"tests/torchkeel/{f}" for f in FAMILIES)
    report = tmp_path / "report.xml"
    result = run_python(
        *(
            "-m",
            "pytest",
            "-q",
            "--tb=short",
            "-p",
            "no:cacheprovider",
            "--junitxml",
            report,
            *files,
        ),
        path=[built.site("xpu")],
        cwd=REPOSITORY,
        timeout=6 * 3600,
        KEEL_STAND_IN="xpu",
        **stand_in.sycl_variables(),
    )
    assert result.returncode == 0, result.stdout[-8000:] + result.stderr[-2000:]

    cases = ElementTree.parse(report).iter("testcase")
    passed = [f"{c.get('classname')}.{c.get('name')}" for c in cases if c.find("skipped") is None]
    for family, path in [*((family, "portable") for family in FAMILIES), ("grouped", "agnostic")]:
        assert any(f".{family}." in name and f"[xpu-{path}" in name for name in passed)
