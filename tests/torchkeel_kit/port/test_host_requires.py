"""A port with other people's libraries."""

import json
import subprocess

import pytest

from dependent import NEEDS, SUMS, USES, bill_of, parts_of, unpacked
from processes import output_of
from torchkeel_kit import conda, toolchains

from .porting import package, port

pytestmark = pytest.mark.network

MODULE = """
#include <torch/extension.h>
PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) { m.def("sums", &sums); }
"""
EXTENSION = 'CppExtension("tiny", ["a.cpp"], libraries=["zstd", ":libz.a"])'
OPTIONS = [f"--host-requires={spec}" for spec in NEEDS]
CALL = "import torch, tiny; print(tiny.sums())"


@pytest.fixture
def source(tmp_path):
    return package(tmp_path / "tiny", {"a.cpp": USES + MODULE}, EXTENSION, more='license="MIT"')


def test_a_wheel_bundles_them_lists_them_and_can_be_repeated(source, tmp_path):
    done = port(source, *OPTIONS, "--out", tmp_path / "dist")
    assert "warning" not in done.stderr
    (wheel,) = tmp_path.glob("dist/*.whl")
    site = unpacked(wheel, tmp_path / "site")
    assert output_of(CALL, path=[site]) == SUMS
    assert [path.name[:8] for path in site.glob("tiny.libs/*")] == ["libzstd-"]
    assert {"xxhash", "zlib", "zstd", "torch-headers"} <= {*parts_of(bill_of(site))}
    assert [*tmp_path.glob("dist/debug/*/tiny.abi3.so.debug")]
    assert "the same bytes" in port(source, *OPTIONS, "--out", tmp_path, "--like", wheel).stderr


@pytest.mark.slow
def test_a_conda_package_depends_on_them(source, tmp_path):
    port(source, *OPTIONS, "--format", "conda", "--out", tmp_path / "dist")
    cph = toolchains.install("conda-build") / "bin" / "cph"
    tree = tmp_path / "tree"
    subprocess.run([cph, "extract", *tmp_path.glob("dist/*.conda"), "--dest", tree], check=True)
    depends = json.loads((tree / "info" / "index.json").read_text())["depends"]
    assert "zstd" in {line.split()[0] for line in depends}
    assert "zstd" in parts_of(bill_of(tree / "site-packages"))
    conda.create(prefix := tmp_path / "env", ["zstd"])
    (prefix / "lib" / "python3.12").mkdir()
    site = (tree / "site-packages").rename(prefix / "lib" / "python3.12" / "site-packages")
    found = subprocess.check_output(["ldd", site / "tiny.abi3.so"], text=True)
    assert f"libzstd.so.1 => {prefix}" in found
    assert output_of(CALL, path=[site]) == SUMS
