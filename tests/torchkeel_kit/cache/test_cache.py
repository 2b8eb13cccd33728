"""`keel cache`, and what an interrupted or second process finds in the cache."""

import os
import signal
import subprocess
import sys
import time

import pytest

from dependent import new_project
from torchkeel_kit import cache
from torchkeel_kit.cli import main

KEEL = (sys.executable, "-m", "torchkeel_kit")
FILL = """
import sys
from torchkeel_kit import cache
cache.ensure(cache.root() / sys.argv[1], lambda f: (f / "data").write_bytes(b"x" * 3_000_000))
print(flush=True)
sys.stdin.read()
"""


@pytest.fixture
def root(tmp_path, monkeypatch):
    monkeypatch.setenv("KEEL_CACHE", str(tmp_path))
    for name, days in {"toolchains/old": 40, "toolchains/new": 1, "headers/old": 40}.items():
        subprocess.run(
            [sys.executable, "-c", FILL, name], input=b"", capture_output=True, check=True
        )
        for path in (tmp_path / name, *(tmp_path / name).iterdir()):
            os.utime(path, (time.time() - days * 86400,) * 2)
    return tmp_path


def left(root):
    return sorted(str(path.parent.relative_to(root)) for path in root.glob("*/*/data"))


def test_it_shows_sizes_and_deletes_nothing(root, capfd):
    assert main(["cache"]) == 0
    rows = {row[3]: row[:3] for row in map(str.split, capfd.readouterr().out.splitlines())}
    assert (rows["toolchains"], rows[str(root)]) == (["6", "MB", "2"], ["9", "MB", "in"])
    assert len(left(root)) == 3


def test_pruning_takes_what_is_old_and_ours(root):
    (root / "headers" / "mine").mkdir()
    (root / "headers" / "mine" / "data").touch()
    assert main(["cache", "toolchains", "--prune"]) == 0
    assert left(root) == ["headers/mine", "headers/old", "toolchains/new"]
    assert main(["cache", "--prune", "0"]) == 0
    assert left(root) == ["headers/mine"]


def test_what_is_in_use_stays_and_counts_as_new(root):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", FILL, "headers/old"], **pipes) as user:
        user.stdout.readline()
        with cache.locked(root / "toolchains" / "old"):
            subprocess.run([*KEEL, "cache", "--prune", "0"], capture_output=True, check=True)
    assert left(root) == ["headers/old", "toolchains/old"]
    assert main(["cache", "--prune", "2"]) == 0
    assert left(root) == ["headers/old"]


@pytest.mark.parametrize(
    ("words", "message"), [(["toolchain"], "mean 'toolchains'"), (["--prune=-1"], "0 or more")]
)
def test_a_call_that_cannot_be_used(root, capfd, words, message):
    assert main(["cache", "--prune", "0", *words]) == 2
    assert message in capfd.readouterr().err
    assert len(left(root)) == 3


@pytest.mark.network
def test_an_interrupted_build_and_two_at_once_give_the_wheel_of_a_clean_one(tmp_path):
    project = new_project(tmp_path / "p")
    options = {"cwd": project, "stderr": subprocess.PIPE, "stdout": subprocess.DEVNULL}
    with subprocess.Popen([*KEEL, "build", "--clean"], start_new_session=True, **options) as first:
        assert any(b"Building CXX" in line for line in first.stderr)
        os.killpg(first.pid, signal.SIGINT)
        first.stderr.read()
    assert first.returncode != 0
    assert not [*project.glob("dist/*")]
    both = [subprocess.Popen([*KEEL, "build"], **{**options, "stderr": None}) for _ in range(2)]
    assert [build.wait() for build in both] == [0, 0]
    (wheel,) = project.glob("dist/*.whl")
    assert sorted(p.name for p in project.glob("dist/*")) == ["debug", wheel.name]
    assert (
        main(["build", str(project), "--out", str(tmp_path), "--clean", "--like", str(wheel)]) == 0
    )
