"""Conda packages beside conda-forge's real torch."""

import json

import pytest

from ..audit import builders as make
from ..audit.running import keel

pytestmark = pytest.mark.network


def package(folder, name, binary, depends):
    files = {
        f"site-packages/{name.replace('-', '_')}/{file}": contents
        for file, contents in {"__init__.py": "", "libk.so": binary}.items()
    }
    return make.conda(folder, files, depends, name=name)


def test_packages_go_beside_conda_forges_torch(tmp_path):
    base = package(tmp_path, "ext", make.stable(make.SHIM_2_10), ["pytorch >=2.10", "six 1.17.0"])
    future = package(tmp_path, "ext-next", make.stable("torch_from_the_future"), ["ext ==1.0"])
    cuda = package(tmp_path, "ext-cuda", make.stable(needs=("libtorch_cuda.so",)), ["ext ==1.0"])
    link = {"noarch": {"type": "python", "entry_points": ["tool = tool:main"]}}
    tool = make.conda(
        tmp_path,
        {"site-packages/tool.py": "def main(): pass"},
        [],
        name="tool",
        subdir="noarch",
        info={"info/link.json": json.dumps({**link, "package_metadata_version": 1})},
    )
    test = "python -c 'import ext, six, torch; assert torch.ones(3).sum() == 3'"
    result = keel(
        "matrix", base, future, cuda, tool, "--torch", "2.13,2.99", "--test", test, "--json"
    )
    cells = [artifact["cells"] for artifact in result.artifacts]
    assert [[cell["status"] for cell in own] for own in cells] == [
        ["passed", "skipped"],
        ["failed", "skipped"],
        ["skipped", "skipped"],
        ["loads"],
    ], result.out
    assert (result.status, cells[0][0]["torch"][:5]) == (1, "2.13.")
    assert "undefined symbol: torch_from_the_future" in cells[1][0]["reason"]
    assert "another build of torch" in cells[2][0]["reason"]
    assert [step["kind"] for step in cells[3][0]["steps"]] == ["import", "script"]


def test_a_conda_package_cannot_go_beside_pypis_torch(tmp_path):
    result = keel("matrix", make.conda(tmp_path, {}), "--source", "pypi")
    assert (result.status, "Leave out --source" in result.err) == (2, True)


def test_an_unreachable_channel_is_a_setup_error(tmp_path, monkeypatch):
    monkeypatch.setenv("KEEL_CONDA_CHANNEL", (tmp_path / "absent").as_uri())
    result = keel("matrix", make.conda(tmp_path, {}), "--json")
    (cell,) = result.artifacts[0]["cells"]
    assert (result.status, cell["status"]) == (2, "setup-error")
    assert "absent" in cell["reason"]
