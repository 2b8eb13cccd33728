"""An option that names a report's file writes over nothing else."""

import json
import resource
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from .audit import builders as make
from .audit.running import keel

KEEL = [sys.executable, "-B", "-m", "torchkeel_kit"]


@pytest.fixture
def wheel(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("KEEL_CACHE", str(tmp_path / "cache"))
    return make.wheel(Path("dist"), {"tool.py": ""}, (), name="tool", tag="py3-none-any")


def contents():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


@pytest.mark.parametrize("call", ["audit --report", "matrix --report", "matrix --junit"])
@pytest.mark.parametrize("target", ["a-1-0.conda", "k.so.1", "my.json", "link.json", "dist", ""])
def test_the_first_of_a_list_of_files_is_not_taken_for_the_report(wheel, call, target):
    for name in ("a-1-0.conda", "k.so.1", "my.json"):
        Path(name).write_text("mine")
    Path("link.json").symlink_to(wheel)
    before = contents()
    result = keel(*call.split(), target or wheel, wheel)
    assert (result.status, "would write over" in result.err, contents()) == (2, True, before)


def test_two_reports_need_two_files(wheel):
    result = keel("matrix", wheel, "--report", "out", "--junit", "./out")
    assert (result.status, "the file of --report" in result.err) == (2, True)


def test_an_earlier_report_an_empty_file_and_a_link_are_written(wheel):
    Path("empty").touch(0o600)
    Path("link").symlink_to("empty")
    for target in ("new/report", "new/report", "empty", "link"):
        assert keel("audit", wheel, "--report", target).status == 0
        assert json.loads(Path(target).read_text())["schema"] == 1
    assert (Path("link").is_symlink(), Path("empty").stat().st_mode & 0o777) == (True, 0o600)


def test_a_descriptor_is_written(wheel):
    script = '"$@" --report /dev/fd/3 3>log >/dev/null'
    subprocess.run(["sh", "-c", script, "sh", *KEEL, "audit", wheel], check=True)
    assert json.loads(Path("log").read_text())["schema"] == 1


def test_a_full_disk_leaves_the_old_report_whole(wheel):
    keel("audit", wheel, "--report", "audit.json")
    before = contents()
    done = subprocess.run(
        [*KEEL, "audit", wheel, "--report", "audit.json"],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100)),
        capture_output=True,
        text=True,
        check=False,
    )
    assert (done.returncode, "could not write" in done.stderr, contents()) == (2, True, before)


def test_a_matrix_that_does_not_finish_leaves_the_old_reports_whole(wheel):
    for name in ("matrix.json", "matrix.xml"):
        shutil.copy(Path(__file__).with_name("version_1") / name, name)
    before = contents()
    result = keel("matrix", "absent.whl", "--report", "matrix.json", "--junit", "matrix.xml")
    assert (result.status, "no such file" in result.err, contents()) == (2, True, before)
