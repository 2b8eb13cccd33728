"""The samples of torch's own operator database."""

from pathlib import Path

import pytest

from processes import run_python
from projects import REPOSITORY


@pytest.mark.lengthy
def test_scaled_dot_product_attention():
    result = run_python(
        Path(__file__).with_name("torch_samples.py"), path=[REPOSITORY / "tests" / "support"]
    )
    assert result.returncode == 0, result.stderr
    assert int(result.stdout) > 40
