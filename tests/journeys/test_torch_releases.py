"""What torch.compile can trace differs between releases, and the environment has only one."""

import shlex

import pytest

from beside_torch import passed_cell
from projects import REPOSITORY
from torchkeel_kit.cli import main

pytestmark = [pytest.mark.network, pytest.mark.slow]


@pytest.mark.parametrize("torch", ["oldest", "newest"])
def test_the_operators_work_with_its_tools(tmp_path, torch):
    assert main(["build", str(REPOSITORY), f"--out={tmp_path}"]) == 0
    (wheel,) = tmp_path.glob("*.whl")
    chosen = REPOSITORY / "tests" / "torchkeel", "-k", "with_torch or compil or no_gradient"
    command = "KEEL_DEVICE=cpu KEEL_BEST_PATH=1 python -m pytest -q -p no:cacheprovider "
    command += shlex.join(map(str, chosen))
    needs = "pytest", "hypothesis", "setuptools"  # the last for Inductor
    cell = passed_cell([wheel], command, *needs, torch=torch, timeout=1800)
    assert " passed" in cell["steps"][-1]["output"]
