"""Conda environments and packages, through rattler, so that no conda need be installed.

rattler runs in a child process: its threads don't survive a fork, and can crash the
interpreter's shutdown. ci/pixi imports this package with only rattler and PyYAML at hand.
"""

import json
import os
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from ..errors import KeelError
from .condarc import channel, network

__all__ = ["UnsolvableError", "channel", "create", "network", "subdir", "worker"]

# The exit status of a worker that was given specs which nothing meets.
UNSOLVABLE = 3


def worker(function: str, *arguments: object) -> tuple[list[str], dict[str, str]]:
    """The command and environment that run a function of `_worker`. Its last line is JSON."""
    path = os.pathsep.join([*filter(None, sys.path), str(Path(__file__).parents[2])])
    command = [sys.executable, "-m", f"{__name__}._worker", function]
    variables = {**os.environ, **network(), "PYTHONPATH": path}
    return [*command, json.dumps(arguments, default=str)], variables


class UnsolvableError(KeelError):
    """The channel answered, and has no packages that meet the specs. Its text is the solver's."""


def subdir(architecture: str) -> str:
    """conda's name for Linux on it."""
    return f"linux-{architecture.replace('x86_64', '64')}"


def create(
    prefix: Path,
    specs: Sequence[str],
    *,
    dependencies: bool = True,
    glibc: str = "",
    architecture: str = "",
) -> None:
    """Installs the packages that match `specs` into `prefix`. By default they suit this machine."""
    if dependencies:
        command, variables = worker(
            "install", prefix, specs, [], architecture and subdir(architecture)
        )
    else:
        command, variables = worker("install_alone", prefix, specs)
    variables |= {"CONDA_OVERRIDE_GLIBC": glibc} if glibc else {}
    child = subprocess.run(command, env=variables, capture_output=True, text=True, check=False)
    if child.returncode == UNSOLVABLE and glibc:
        raise UnsolvableError(" ".join(child.stderr.split()))
    if child.returncode != 0:
        raise KeelError(
            f"could not install {', '.join(specs)} from {channel()}: {child.stderr.strip()}\n"
            "Check the network and the free disk space, or set KEEL_CONDA_CHANNEL to a mirror."
        )
