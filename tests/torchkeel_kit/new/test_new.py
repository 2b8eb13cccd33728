"""`keel new`. tests/journeys builds and runs what it writes."""

import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import tomllib
import torch

from processes import output_of
from projects import REPOSITORY
from shell import sh
from torchkeel_kit import resources, toolchains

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


# How torch's Python defines operators, outside the examples of its docstrings.
DEFINES = re.compile(
    r"""^(?!.*>>>).*(?:Library\(\s*"(\w+)",\s*"(?:DEF|FRAGMENT)"|custom_op\(\s*"(\w+)::)""", re.M
)


def test_each_namespace_of_torch_is_refused(tmp_path):
    listing = "import torch; print(*(schema.name for schema in torch._C._jit_get_all_schemas()))"
    names = {name.partition("::")[0] for name in output_of(listing).split()}
    for file in Path(torch.__file__).parent.rglob("*.py"):
        text = file.read_text("utf-8")
        if "testing" not in file.parts and ("Library(" in text or "custom_op(" in text):
            names |= set(map("".join, DEFINES.findall(text)))
    assert {"sparse", "quantized", "profiler", "fsdp"} < names
    accepted = {name for name in names if keel("new", tmp_path / name).status != 2}
    assert accepted <= {"mylib", "example"}  # of examples in torch's docstrings


def test_no_project_asks_an_index_for_a_name_that_anyone_could_register(tmp_path):
    assert keel("new", tmp_path / "demo").status == 0
    for project in (REPOSITORY, tmp_path / "demo", tmp_path / "demo/cuda"):
        text = (project / "pyproject.toml").read_text()
        assert "optional-dependencies" not in text
        assert not [r for r in tomllib.loads(text)["build-system"]["requires"] if "keel" in r]


def test_pip_builds_the_project_with_the_keel_on_path(tmp_path):
    assert keel("new", tmp_path / "demo").status == 0
    (tmp_path / "bin").mkdir()
    pip = f"{shlex.quote(sys.executable)} -m pip wheel --no-deps ./demo"
    options = {"folder": tmp_path, "CXX": shutil.which("g++")}
    assert "`keel`, which is not on PATH" in " ".join(sh(pip, status=1, **options).split())
    (tmp_path / "bin/keel").symlink_to(shutil.which("keel"))
    sh(f"PATH=$PWD/bin:$PATH {pip}", **options)
    assert len(list(tmp_path.glob("demo-*.whl"))) == 1


def test_recipes_and_wheels_have_the_same_compilers():
    config = dict(re.findall(r'(\w+):\n  - "?([\w.-]+)', resources.CONDA_CONFIG.read_text()))
    pinned = {*toolchains.pinned("cpu"), *toolchains.pinned("cuda")}
    wanted = {
        f"{config[kind]}{suffix} {config[f'{kind}_version']}.*"
        for kind, suffix in (
            ("cxx_compiler", "_linux-64"),
            ("c_stdlib", "_linux-64"),
            ("cuda_compiler", ""),
        )
    }
    assert wanted <= pinned
