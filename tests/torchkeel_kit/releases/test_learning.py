"""`keel audit --learn`. Each step is a process, as the kit reads its releases once."""

import json
import subprocess
import sys

import pytest

from ..audit import builders as make
from ..matrix import fake_torch


def keel(folder, *words):
    command = [sys.executable, "-m", "torchkeel_kit", "audit", *map(str, words)]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)


@pytest.mark.network
def test_an_installed_kit_learns_a_later_release(tmp_path, monkeypatch):
    shim = "aoti_torch_from_the_future"
    index = fake_torch.index(tmp_path / "index", {"2.99.0": (make.SHIM_2_9, shim)})
    monkeypatch.setenv("UV_DEFAULT_INDEX", index)
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "data"))
    wheel = make.wheel(tmp_path, {"ext/libk.so": make.stable(shim)}, ["torch>=2.99"])
    before = keel(tmp_path, wheel, "--torch", "2.99")
    assert (before.returncode, "keel audit --learn 2.99" in before.stderr) == (2, True)

    learned = keel(tmp_path, "--learn", "2.99")
    assert (learned.returncode, learned.stdout) == (0, "keel now knows torch 2.99.0.\n")
    absent = keel(tmp_path, "--learn", "2.98")
    assert (absent.returncode, "the index has no torch 2.98" in absent.stderr) == (2, True)

    after = keel(tmp_path, wheel, "--json")
    (report,) = json.loads(after.stdout)["artifacts"]
    loading = [version for version, verdict in report["torch"].items() if verdict["loads"]]
    assert (after.returncode, loading, report["min_torch"]) == (0, ["2.99.0"], "2.99")

    (facts,) = (tmp_path / "data").rglob("2.99.json")
    facts.write_text("{")
    damaged = keel(tmp_path, wheel)
    assert (damaged.returncode, "Delete it, and learn it again" in damaged.stderr) == (2, True)
