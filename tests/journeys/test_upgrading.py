"""Someone brings what they made with release 0.1.0 to today's kit."""

import re
import shlex
import sys
import zipfile

import pytest

from processes import output_of
from projects import REPOSITORY
from shell import sh
from torchkeel_kit import settings
from torchkeel_kit.cli import main

pytestmark = pytest.mark.network

RELEASE = "e89ecb0"
PYTHON = shlex.quote(sys.executable)


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    folder = tmp_path_factory.mktemp("release")
    sh(f"git archive {RELEASE} | tar -xC {folder}", REPOSITORY)
    return folder


def released_keel(release, words, folder):
    return sh(f"{PYTHON} -m torchkeel_kit {words}", folder, PYTHONPATH=release / "src")


def test_a_new_project_builds_and_runs(release, tmp_path):
    released_keel(release, "new my-ops", tmp_path)
    assert '"torchkeel-kit"' in (tmp_path / "my-ops/pyproject.toml").read_text()
    assert main(["build", str(tmp_path / "my-ops"), "--out", str(tmp_path / "dist")]) == 0
    with zipfile.ZipFile(next(tmp_path.glob("dist/*.whl"))) as wheel:
        wheel.extractall(tmp_path / "site")
    code = "import torch, my_ops; print(my_ops.swiglu(torch.tensor([50.0]), torch.tensor([2.0])))"
    assert output_of(code, path=[tmp_path / "site"]) == "tensor([100.])"


def test_each_receipt_selects_what_it_did(release, tmp_path, capsys):
    manual = (release / "docs/receipts.md").read_text()
    (tmp_path / "own.toml").write_text(re.search(r"```toml\n(.*?)```", manual, re.S)[1])

    def show(receipt, project):
        assert main(["receipt", "show", str(receipt), "--project", str(project)]) == 0
        return capsys.readouterr().out

    for receipt in (tmp_path / "own.toml", *release.glob("recipes/receipts/*.toml")):
        before = released_keel(release, f"receipt show {receipt}", release)
        assert show(receipt, release) == before
        # Today's catalogue has other kernels, and must still know each word of the receipt.
        assert show(receipt, REPOSITORY).startswith("receipt ")


def test_each_key_of_tool_keel_means_what_it_did(release, tmp_path):
    manual = (release / "docs/kit.md").read_text()
    table = re.search(r"```toml\n(.*?)```", manual, re.S)[1]
    table = table.replace("schema = 1", 'schema = 1\nwaive = ["unstable-abi"]')
    (tmp_path / "pyproject.toml").write_text(table)
    found = settings.load(tmp_path)
    assert (found.test_command, found.test_requires, found.waive) == (
        "python -m pytest {project}/tests",
        ("pytest",),
        ("unstable-abi",),
    )
    assert {name: (one.project, one.recipe) for name, one in found.backends.items()} == {
        "cpu": (tmp_path, tmp_path / "recipe"),
        "cuda": (tmp_path / "cuda", tmp_path / "cuda/recipe"),
    }
    assert [*settings.load(release).backends] == ["cpu", "cuda", "rocm", "xpu"]
    assert [*settings.load(release / "wheels/rocm").backends] == ["rocm"]
    assert [*settings.load(release / "wheels/kit").backends] == ["python"]
