"""A file that keel publishes is whole or absent."""

import os
import subprocess
import sys

import pytest

from torchkeel_kit import files
from torchkeel_kit.errors import InputError

KILLED = """
import os, pathlib, sys
from torchkeel_kit import files
with files.replacing(pathlib.Path(sys.argv[1])) as stream:
    stream.write(bytes(1 << 20))
    stream.flush()
    os.kill(os.getpid(), 9)
"""


@pytest.fixture
def old(tmp_path):
    (tmp_path / "a.whl").write_text("old")
    return tmp_path / "a.whl"


def test_a_killed_writer_leaves_nothing(old):
    assert subprocess.run([sys.executable, "-c", KILLED, old], check=False).returncode == -9
    assert [path.read_text() for path in old.parent.iterdir()] == ["old"]


@pytest.mark.parametrize("unnamed_files", [True, False])
def test_a_full_disk_keeps_the_old_file_and_the_next_write_works(old, monkeypatch, unnamed_files):
    if not unnamed_files:
        monkeypatch.setattr(os, "O_TMPFILE", 0)

    def write_to_a_full_disk():
        with files.replacing(old) as stream, open("/dev/full", "wb") as full:  # noqa: PTH123
            os.dup2(full.fileno(), stream.fileno())
            stream.write(b"new")

    with pytest.raises(InputError, match=r"could not write .*a\.whl: No space left on device"):
        write_to_a_full_disk()
    assert [path.read_text() for path in old.parent.iterdir()] == ["old"]
    files.write(old, b"new")
    assert [path.read_text() for path in old.parent.iterdir()] == ["new"]
