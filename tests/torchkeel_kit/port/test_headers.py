"""Builds one extension against torch's own headers and against ours, and compares the two."""

import email
import fnmatch
import json
import shlex
import shutil
import sys
import zipfile
from pathlib import Path

import pytest

from processes import run_python
from shell import sh
from torchkeel_kit import files

from .porting import SAMPLE, port

pytestmark = pytest.mark.network

CASES = Path(__file__).with_name("sample_cases.py")
# Python or pybind11 words these after the class's own name.
ANY_TEXT = {"new attribute", "no constructor"}
# An exception crosses torch.ops as one of the standard library's. The manual says so.
PLAIN_RUNTIME_ERROR = {"no kernel"}


def outcomes(folder):
    result = run_python(CASES, path=[folder])
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def contents(folder):
    return {path: path.is_file() and files.sha256(path) for path in folder.rglob("*")}


@pytest.fixture(scope="module")
def ordinary(tmp_path_factory):
    folder = shutil.copytree(SAMPLE, tmp_path_factory.mktemp("ordinary") / "sample")
    built = run_python("setup.py", "build_ext", "--inplace", cwd=folder)
    assert built.returncode == 0, built.stderr[-4000:]
    return outcomes(folder)


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    before = contents(SAMPLE)
    made = Path(port(SAMPLE, "--out", tmp_path_factory.mktemp("dist")).stdout.strip())
    assert contents(SAMPLE) == before
    return made


def comparable(found):
    for name in ANY_TEXT:
        del found[name]["text"]
    for name in PLAIN_RUNTIME_ERROR:
        del found[name]["raises"]
    return found


def test_a_port_does_what_an_ordinary_build_does(ordinary, wheel, tmp_path):
    shutil.unpack_archive(wheel, tmp_path, "zip")
    assert sum("gives" in outcome for outcome in ordinary.values()) > 55
    assert ordinary["nothing leaks"] == {"gives": ["list"]}
    assert comparable(outcomes(tmp_path)) == comparable(json.loads(json.dumps(ordinary)))


@pytest.mark.slow
@pytest.mark.parametrize("torch", ["2.10", "2.11", "2.12", "2.14", "2.15", "2.16"])
def test_it_does_the_same_beside_each_torch(ordinary, wheel, torch, tmp_path):
    test = f"python {shlex.quote(str(CASES))} > {tmp_path}/found.json"
    keel = f"{sys.executable} -m torchkeel_kit"
    sh(
        f"{keel} matrix {wheel} --torch {torch} --test-requires numpy --test {shlex.quote(test)}",
        tmp_path,
    )
    found = json.loads((tmp_path / "found.json").read_text())
    # Each torch has its own words for its errors.
    assert {name: one.get("gives", "raises") for name, one in found.items()} == {
        name: one.get("gives", "raises") for name, one in ordinary.items()
    }


def test_the_wheel_is_for_every_python_and_torch(wheel):
    assert wheel.name == "sample-1.2+keel.cpu-cp310-abi3-manylinux_2_28_x86_64.whl"
    with zipfile.ZipFile(wheel) as archive:
        names, info = archive.namelist(), "sample-1.2+keel.cpu.dist-info"
        fields = email.message_from_bytes(archive.read(f"{info}/METADATA"))
    assert fields.get_all("Requires-Dist") == ["torch>=2.10", "packaging"]
    assert {"sample/_C.abi3.so", f"{info}/licenses/LICENSE"} <= {*names}
    assert fnmatch.filter(names, f"{info}/licenses/third-party/torch-headers-*/torch.txt")
    audit = json.loads(sh(f"{sys.executable} -m torchkeel_kit audit --json {wheel}", wheel.parent))
    assert audit["artifacts"][0]["findings"] == []


def test_an_sdist_gives_the_same_files_but_for_its_name_in_the_bill(wheel, tmp_path):
    sdist = shutil.make_archive(tmp_path / "sample-1.2", "gztar", SAMPLE.parent, "sample")
    other = port(sdist, "--out", tmp_path).stdout.strip()
    with zipfile.ZipFile(wheel) as first, zipfile.ZipFile(other) as second:
        assert first.namelist() == second.namelist()
        bill, record = sorted(
            (name for name in first.namelist() if first.read(name) != second.read(name)),
            reverse=True,
        )
        assert record.endswith("/RECORD")
        assert files.sha256(Path(sdist)) in second.read(bill).decode()
