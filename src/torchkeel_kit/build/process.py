"""Runs the build's tools, with their output on stderr."""

import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from .. import cache
from ..errors import InputError, KeelError

# A tool that ran out of space has usually deleted what it was writing, so some is free again.
_NEARLY_FULL = 100 << 20


def run(
    command: Sequence[object],
    doing: str,
    variables: Mapping[str, str] | None = None,
    cwd: str | Path | None = None,
    *,
    quiet: bool = False,
    remedy: str = "",
    diagnose: Callable[[], None] = lambda: None,
) -> None:
    """With `quiet`, shows the output only if the tool fails.

    After a failure, `diagnose` may raise an error that names the cause better than the tool does.
    """
    # Build environments are separate from the caller's, whose modules must not leak into them.
    inherited = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    sys.stderr.flush()
    result = subprocess.run(
        list(map(str, command)),
        env={**inherited, **(variables or {})},
        cwd=cwd,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE if quiet else 2,
        stderr=subprocess.STDOUT,
        # Permissions end up in archives, which must not depend on who built them.
        umask=0o022,
        check=False,
    )
    if result.returncode != 0:
        diagnose()
        if quiet:
            sys.stderr.write(result.stdout.decode(errors="replace"))
        _blame_a_full_disk(doing)
        raise KeelError(
            f"{doing} failed with status {result.returncode}. Its output is above. {remedy}".strip()
        )


def _blame_a_full_disk(doing: str) -> None:
    for folder, variable in ((cache.root(), "KEEL_CACHE"), (Path(tempfile.gettempdir()), "TMPDIR")):
        if folder.is_dir() and (free := shutil.disk_usage(folder).free) < _NEARLY_FULL:
            raise InputError(
                f"{doing} failed, and the disk of {folder} is full ({free >> 20} MiB free). "
                f"Free some space, or set {variable} to a folder on another disk."
            )
