"""Runs a child that may crash, hang or leave children of its own."""

import os
import subprocess
import tempfile
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from .. import children
from ..errors import KeelError
from ..masking import mask

_KEPT_OUTPUT = 32 << 10
_SETUP_SECONDS = 3600


class SetupError(KeelError):
    """A cell could not be set up, which says nothing about the artifact."""

    exit_status = 2


@dataclass(frozen=True)
class Finished:
    # Negative for a signal. None if it was stopped for taking too long.
    status: int | None
    # The end of stdout and stderr.
    output: str
    seconds: float


def run(
    command: Sequence[str | Path],
    *,
    seconds: float,
    variables: Mapping[str, str] | None = None,
    folder: Path | None = None,
) -> Finished:
    started = time.monotonic()
    # A file, since a grandchild could hold a pipe open for ever.
    with tempfile.TemporaryFile() as log:
        with children.ended_afterwards():
            child = subprocess.Popen(
                command,
                env=variables,
                cwd=folder,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=subprocess.STDOUT,
                # So that a test which signals its own process group doesn't hit keel.
                start_new_session=True,
            )
            try:
                status: int | None = child.wait(seconds)
            except subprocess.TimeoutExpired:
                status = None
            took = time.monotonic() - started
        child.poll()
        # Masked before it is cut, since half an address can't be told from other text.
        log.seek(max(0, log.seek(0, os.SEEK_END) - 2 * _KEPT_OUTPUT))
        return Finished(status, mask(log.read().decode(errors="replace"))[-_KEPT_OUTPUT:], took)


def set_up(
    what: str, command: Sequence[str | Path], variables: Mapping[str, str] | None = None
) -> str:
    """Runs a step of the set-up, and returns its output."""
    finished = run(command, seconds=_SETUP_SECONDS, variables=variables)
    if finished.status != 0:
        cause = " ".join(finished.output.split())[-1500:] or "it gave no reason"
        raise SetupError(f"could not {what}: {cause}")
    return finished.output
