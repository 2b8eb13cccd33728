"""A signal that ends a command ends all that the command started."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

# As a build does. One grandchild leaves its session and its parent, and one ignores SIGTERM.
PROGRAM = """
import subprocess, sys, tempfile
from torchkeel_kit import cli
def work():
    with tempfile.TemporaryDirectory(dir="."):
        return subprocess.run(["sh", "-c", sys.argv[1]], check=False).returncode
sys.exit(cli.reporting_errors(work))
"""
DAEMON = "(setsid sleep 20 >/dev/null & echo $! >> pids)"
STUBBORN = "trap '' TERM; sleep 20 >/dev/null & echo $! >> pids"


def run(folder, script, *prefix):
    command = [*prefix, sys.executable, "-c", PROGRAM, script]
    streams = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    # Whatever started the tests may have left signals ignored.
    defaults = ["env", "--default-signal"]
    status = subprocess.run([*defaults, *command], cwd=folder, **streams, check=False).returncode
    alive = [int(p) for p in (folder / "pids").read_text().split() if Path("/proc", p).exists()]
    for process in alive:
        os.kill(process, signal.SIGKILL)
    return status, len(alive), [path.name for path in folder.iterdir()]


@pytest.mark.parametrize("name", ["HUP", "INT", "QUIT", "TERM"])
def test_each_signal(tmp_path, name):
    found = run(tmp_path, f"{DAEMON}; kill -{name} $PPID; sleep 20")
    assert found == (128 + signal.Signals[f"SIG{name}"], 0, ["pids"])


def test_a_child_that_will_not_end_and_a_second_signal(tmp_path):
    script = f"{STUBBORN}; kill -HUP $PPID; sleep .5; kill -HUP $PPID; wait"
    assert run(tmp_path, script) == (129, 0, ["pids"])


def test_under_nohup_it_carries_on_and_leaves_a_tools_server_alone(tmp_path):
    assert run(tmp_path, f"{DAEMON}; kill -HUP $PPID; sleep .2", "nohup") == (0, 1, ["pids"])
