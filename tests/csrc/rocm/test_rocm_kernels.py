"""Runs the ROCm wheel's gfx942 code in an emulator, through its bindings; see emulated_gpu.py."""

import re
from pathlib import Path

import pytest

import built
from processes import run_python
from projects import REPOSITORY

HERE = Path(__file__).parent
SHARED = REPOSITORY / "tests" / "torchkeel"

pytestmark = pytest.mark.backend


@pytest.mark.parametrize(
    "selection",
    [
        (HERE / "device_cases.py", HERE / "algebra_cases.py", "-Wignore:These paths of the"),
        (SHARED / "attention", "-m", "emulated"),
        (SHARED / "grouped", "-m", "emulated"),
    ],
    ids=["own", "attention", "grouped"],
)
def test_in_the_emulator(selection):
    result = run_python(
        *(
            "-m",
            "pytest",
            "-q",
            "--tb=short",
            "-p",
            "ck_draws",
            "-p",
            "no:cacheprovider",
            *selection,
        ),
        path=[built.site("rocm"), HERE, REPOSITORY / "tests" / "support"],
        cwd=REPOSITORY,
        KEEL_STAND_IN="rocm",
        OMP_NUM_THREADS="1",
    )
    assert result.returncode == 0, result.stdout[-8000:] + result.stderr[-2000:]
    assert not re.search(r"\d+ skipped", result.stdout)
