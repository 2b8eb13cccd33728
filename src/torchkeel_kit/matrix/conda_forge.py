"""Environments with torch from conda-forge, and local packages installed into them."""

import json
import platform
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from .. import conda
from .process import set_up


def subdir() -> str:
    """The channel's name for this machine's platform."""
    return conda.subdir(platform.machine())


def _in_child(what: str, function: str, *arguments: object) -> Any:
    output = set_up(f"{what} ({conda.channel()})", *conda.worker(function, *arguments))
    return json.loads(output.splitlines()[-1])


def torch_builds(pattern: str) -> dict[str, dict[str, str]]:
    """For each version with a build that matches `pattern`: by Python, such a build's name."""
    return dict(_in_child("list the releases of pytorch", "torch_builds", pattern))


def install(prefix: Path, specs: Sequence[str], files: Sequence[Path] = ()) -> None:
    """Adds `specs`, and `files` without their dependencies. An installed torch stays as it is."""
    what = ", ".join([file.name for file in files] or specs)
    _in_child(f"install {what}", "install", prefix, specs, [file.absolute() for file in files])
