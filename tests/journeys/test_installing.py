"""Someone installs torchkeel beside the torch that they have, with the front page's commands."""

import os
import shlex

import pytest

import pages
from projects import REPOSITORY
from shell import served, sh
from torchkeel_kit import conda, toolchains
from torchkeel_kit.matrix import pypi

pytestmark = pytest.mark.network

USE = "python -c " + shlex.quote("""
import torch, torchkeel
offs = torch.tensor([1, 2])
out = torchkeel.grouped_mm(torch.ones(2, 3), torch.arange(6.0).view(2, 3, 1), offs=offs)
print("result", torch.__version__[:4], out.tolist())
""")
RESULT = "result {} [[3.0], [12.0]]"
# Neither is its source's newest release, so an installer has something to upgrade to.
CONDA_TORCH = ["python 3.12.*", "pytorch 2.13.* cpu_mkl*"]
PYPI_TORCH = "torch==2.10.0"


@pytest.fixture(scope="module")
def site(tmp_path_factory, wheels, kit, receipt):
    folder = tmp_path_factory.mktemp("site")
    sh(f"ci/build . --format conda --receipt {receipt}", REPOSITORY, kit, KEEL_DIST=wheels)
    with served(folder) as server:
        sh(f"ci/publish . {folder} --url {server.url}", REPOSITORY, kit, KEEL_DIST=wheels)
        server.commands = pages.commands(folder, "torchkeel")
        server.commands["pip, with cuda"] = pages.commands(folder, "torchkeel-cuda")["pip"]
        yield server


@pytest.mark.parametrize("label", ["pip, with cuda", "uv"])
def test_from_the_index(tmp_path, site, kit, label):
    python = shlex.quote(str(pypi.interpreter("3.10")))
    sh(f"uv venv --seed -p {python} . && uv pip install -p . {PYPI_TORCH}", tmp_path, kit)

    def run(command):
        return sh(command, tmp_path, tmp_path / "bin", kit, VIRTUAL_ENV=tmp_path)

    before = set(run("uv pip freeze -q").splitlines())
    site.requests.clear()
    run(site.commands[label])
    changed = {line.partition("==")[0] for line in before ^ {*run("uv pip freeze -q").splitlines()}}
    assert changed == {"torchkeel", *["torchkeel-cuda"] * ("cuda" in label)}
    assert any(path.endswith(".whl.metadata") for path in site.requests)
    assert RESULT.format("2.10") in run(USE)
    reason = run(
        "python -c \"import torchkeel; print(torchkeel._core.native.BACKENDS['cuda'].reason)\""
    )
    assert reason.endswith("None\n" if "cuda" in label else "is not installed\n")


def test_conda_from_the_channel(tmp_path, site):
    prefix = tmp_path / "env"
    conda.create(prefix, CONDA_TORCH)
    (prefix / "conda-meta" / "history").touch()
    before = set(prefix.glob("conda-meta/*torch-*.json"))
    program = toolchains.install("conda-build") / "condabin"
    variables = {"CONDA_PKGS_DIRS": tmp_path / "pkgs", "CONDA_REGISTER_ENVS": "false"}
    sh(f"{site.commands['conda']} --yes --prefix {prefix}", tmp_path, program, **variables)
    assert set(prefix.glob("conda-meta/*torch-*.json")) == before
    assert RESULT.format("2.13") in sh(USE, tmp_path, prefix / "bin")


def test_pixi_from_the_channel(tmp_path, site, pixi):
    sh(f"pixi init -c {conda.channel()} && pixi add {shlex.join(CONDA_TORCH)}", tmp_path, pixi)
    before = set(tmp_path.glob(".pixi/envs/default/conda-meta/*torch-*.json"))
    sh(site.commands["pixi"], tmp_path, pixi)
    assert set(tmp_path.glob(".pixi/envs/default/conda-meta/*torch-*.json")) == before != set()
    assert RESULT.format("2.13") in sh(USE, tmp_path, tmp_path / ".pixi/envs/default/bin")


@pytest.fixture
def pixi(tmp_path_factory):
    """A folder with the pixi that runs the tests, or else the pinned one."""
    folder = tmp_path_factory.mktemp("pixi")
    (folder / "pixi").symlink_to(os.environ.get("PIXI_EXE") or REPOSITORY / "ci" / "pixi")
    return folder
