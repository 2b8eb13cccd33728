"""A distributor follows docs/releasing.md with two projects, and users install from the site."""

import json
import re
import shlex

import pytest

import pages
from projects import REPOSITORY
from shell import served, sh
from torchkeel_kit import conda, toolchains
from torchkeel_kit.matrix import pypi

pytestmark = [pytest.mark.network, pytest.mark.slow]

MANUAL = (REPOSITORY / "docs/releasing.md").read_text()
AUTHOR = {
    f"GIT_{role}_{field}": value
    for role in ("AUTHOR", "COMMITTER")
    for field, value in (("NAME", "Someone"), ("EMAIL", "someone@example.org"))
}
OPERATOR = """
#include <zstd.h>

int64_t packed_size(const keel::Tensor& x) {
  char packed[256];
  return ZSTD_compress(packed, sizeof packed, x.data_ptr(), x.numel() * x.element_size(), 1);
}

STABLE_TORCH_LIBRARY_FRAGMENT(packer, m) { m.def("packed_size(Tensor x) -> int"); }
KEEL_LIBRARY_IMPL(packer, m) { m.impl("packed_size", TORCH_BOX(&packed_size)); }
"""
USE = "python -c " + shlex.quote("""
import my_ops, packer, torch
assert my_ops.swiglu(torch.zeros(1), torch.ones(1)).item() == 0
assert 0 < torch.ops.packer.packed_size(torch.zeros(1000)) < 100
print("got", my_ops.__version__)
""")


def step(number, language="sh"):
    return re.search(rf"^## {number}\. .*?```{language}\n(.*?)```", MANUAL, re.S | re.M)[1]


def publish_packer(folder, run):
    project = folder / "packer"
    run(step(1).replace("my-ops", "packer"), folder)
    settings = (project / "pyproject.toml").read_text()

    def require(line):
        (project / "pyproject.toml").write_text(re.sub("host-requires = .*\n", line, settings))

    require('host-requires = ["no-such-library-for-keel"]\n')
    said = [line for line in run(step(3), project, status=2).splitlines() if "error" in line]
    assert (len(said), "no-such-library-for-keel" in said[0]) == (1, True)
    assert not (project / "dist").exists()

    require(step(2, "toml"))
    for name, text in (("CMakeLists.txt", step(2, "cmake")), ("csrc/ops.cpp", OPERATOR)):
        (project / name).write_text((project / name).read_text() + text)
    run(step(3) + step(4) + step(5), project)


@pytest.fixture
def site(tmp_path, kit):
    def run(command, folder, status=0):
        return sh(command, folder, kit, status=status, **AUTHOR)

    release = step(3) + step(4) + step(5)
    run(step(1) + release, tmp_path)
    publish_packer(tmp_path, run)
    run(step(6) + release + step(7), tmp_path / "my-ops")
    with served(tmp_path / "site") as server:
        run(f"keel index --out site --refresh --url {server.url}", tmp_path)
        yield tmp_path / "site"


def check_index(folder, site, kit, label):
    python = shlex.quote(str(pypi.interpreter("3.10")))
    folder.mkdir()
    sh(f"uv venv --seed -p {python} . && uv pip install -p . torch==2.10.0", folder, kit)

    def run(command):
        return sh(command, folder, folder / "bin", kit, VIRTUAL_ENV=folder)

    install = pages.commands(site, "my-ops")[label]
    run(f"{install} && {pages.commands(site, 'packer')[label]}")
    assert "got 0.1.0" in run(USE)
    assert "Wrong results on empty tensors" in run(f"{install}==0.2.0")
    assert "got 0.2.0" in run(USE)
    assert len([*folder.glob("lib/*/site-packages/packer.libs/libzstd*")]) == 1


def check_channel(folder, site):
    prefix = folder / "env"
    conda.create(prefix, ["python 3.12.*", "pytorch 2.13.* cpu_mkl*"])
    (prefix / "conda-meta/history").touch()
    programs = toolchains.install("conda-build") / "condabin"
    variables = {"CONDA_PKGS_DIRS": folder / "pkgs", "CONDA_REGISTER_ENVS": "false"}
    install = pages.commands(site, "my-ops")["conda"]
    for request, version in ((f"{install} packer", "0.1.0"), (f"{install}=0.2.0", "0.2.0")):
        sh(f"{request} --yes --prefix {prefix}", folder, programs, **variables)
        assert f"got {version}" in sh(USE, folder, prefix / "bin")
    (record,) = prefix.glob("conda-meta/packer-*.json")
    assert "zstd" in [line.split()[0] for line in json.loads(record.read_text())["depends"]]


def test_two_projects_share_a_site_and_a_release_is_yanked(tmp_path, site, kit):
    grid = pages.grid(site)
    assert [row.count("passed") for row in grid.values()] == [2] * 6
    check_index(tmp_path / "pip", site, kit, "pip")
    check_index(tmp_path / "uv", site, kit, "uv")
    check_channel(tmp_path, site)
