"""Runs the build's tools, with their output on stderr."""

import os
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from ..errors import KeelError


def run(
    command: Sequence[str | Path],
    doing: str,
    variables: Mapping[str, str] | None = None,
    cwd: str | Path | None = None,
    *,
    quiet: bool = False,
) -> None:
    """With `quiet`, shows the output only if the tool fails."""
    # Build environments are separate from the caller's, whose modules must not leak into them.
    inherited = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    sys.stderr.flush()
    result = subprocess.run(
        command,
        env={**inherited, **(variables or {})},
        cwd=cwd,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE if quiet else 2,
        stderr=subprocess.STDOUT,
        check=False,
    )
    if result.returncode != 0:
        if quiet:
            sys.stderr.write(result.stdout.decode(errors="replace"))
        raise KeelError(f"{doing} failed with status {result.returncode}. Its output is above.")
