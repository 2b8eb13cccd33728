"""What torch.compile can trace differs between releases, and the environment has only one."""

import json
import shlex

import pytest

from projects import REPOSITORY
from torchkeel_kit.cli import main

pytestmark = [pytest.mark.network, pytest.mark.slow]


@pytest.mark.parametrize("torch", ["oldest", "newest"])
def test_the_operators_work_with_its_tools(tmp_path, torch):
    assert main(["build", str(REPOSITORY), f"--out={tmp_path}"]) == 0
    (wheel,), report = tmp_path.glob("*.whl"), tmp_path / "matrix.json"
    chosen = REPOSITORY / "tests" / "torchkeel", "-k", "with_torch or compil or no_gradient"
    command = "KEEL_DEVICE=cpu KEEL_BEST_PATH=1 python -m pytest -q -p no:cacheprovider "
    options = ["--torch", torch, "--timeout", "1800", "--report", str(report)]
    options += ["--test", command + shlex.join(map(str, chosen))]
    needs = "numpy", "pytest", "hypothesis", "setuptools"  # the last for Inductor
    options += [f"--test-requires={name}" for name in needs]
    assert main(["matrix", str(wheel), *options]) == 0
    (cell,) = json.loads(report.read_text())["artifacts"][0]["cells"]
    assert " passed" in cell["steps"][-1]["output"]
