"""`keel new`. tests/journeys builds and runs what it writes."""

import re
import subprocess

import pytest

from torchkeel_kit import resources
from torchkeel_kit.build import toolchain

from ..audit.running import keel


def test_the_project_has_its_own_name_and_a_valid_workflow(tmp_path):
    project = tmp_path / "some whére" / "My_Ops"
    project.mkdir(parents=True)
    subprocess.run(["git", "init", "-q"], cwd=project, check=True)
    assert keel("new", project).status == 0
    files = [path for path in project.rglob("*") if path.is_file() and ".git" not in path.parts]
    assert not [p for p in files if re.search("(?i)keel.template", f"{p}{p.read_text()}")]
    assert 'name = "my-ops-cuda"' in (project / "cuda/pyproject.toml").read_text()
    assert (project / "cuda/version.py").samefile(project / "src/my_ops/_version.py")
    subprocess.run(["actionlint"], cwd=project, check=True)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("my ops", "can't name a package"),
        ("2fast", "can't name a package"),
        ("opé", "can't name a package"),
        ("json", "uses the name 'json'"),
        ("lambda", "uses the name 'lambda'"),
        ("Torch", "uses the name 'torch'"),
        ("taken", "exists and is not empty"),
    ],
)
def test_a_name_that_cannot_be_used(tmp_path, name, message):
    (tmp_path / "taken").mkdir()
    (tmp_path / "taken" / "README.md").write_text("mine")
    result = keel("new", tmp_path / name)
    assert (result.status, message in result.err) == (2, True)
    assert [path.name for path in tmp_path.rglob("*")] == ["taken", "README.md"]


def test_recipes_and_wheels_have_the_same_compilers():
    config = dict(re.findall(r'(\w+):\n  - "?([\w.-]+)', resources.CONDA_CONFIG.read_text()))
    pinned = {*toolchain.pins().strings("cpu"), *toolchain.pins().strings("cuda")}
    wanted = {
        f"{config[kind]}{suffix} {config[f'{kind}_version']}.*"
        for kind, suffix in (
            ("cxx_compiler", "_linux-64"),
            ("c_stdlib", "_linux-64"),
            ("cuda_compiler", ""),
        )
    }
    assert wanted <= pinned
