"""The tests of every backend, on the XPU wheel, with SYCL's CPU device standing in for a GPU.

KEEL_EVERY_CASE=1 adds those in LEFT_OUT.
"""

import os
from pathlib import Path
from xml.etree import ElementTree

import built
import stand_in
from processes import run_python
from projects import REPOSITORY

FAMILIES = ["grouped", "attention", "linalg"]

# As pytest's -k expressions.
LEFT_OUT = [
    # Sized to keep a whole GPU busy.
    "test_more_tiles_than_a_gpu",
    "test_long_batch_prefill",
    "test_output_past_2_to_the_31",
    "test_a_group_large_enough_for_torchs_gemm",
    "test_80000_short_sequences",
    # Costly, and a sibling stays.
    "test_70000_groups and (float32 or agnostic)",
    "test_random_matrices_that_invite_underflow and not sparse",
    "test_every_term and not (16392 and (bfloat16 or float32) and (bmm or outer))",
    "test_small_terms_of_a_long_sum",
    "test_the_error_of_millions and not (portable and float32)",
    # No kernel has a part in these.
    "test_every_mode_of_torch",
    # The path `agnostic` runs the portable kernels for these.
    "agnostic and (attention or linalg or float32 or float64)",
]


def test_the_shared_cases_pass(tmp_path):
    # In one process, because most of the time goes to compiling each kernel at its first launch.
    files = Path(__file__).with_name("device_cases.py"), *(f"tests/torchkeel/{f}" for f in FAMILIES)
    kept = " and ".join(f"not ({expression})" for expression in LEFT_OUT)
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
        *(() if os.environ.get("KEEL_EVERY_CASE") else ("-k", kept)),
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
