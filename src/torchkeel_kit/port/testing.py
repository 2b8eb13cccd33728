"""Has `keel matrix` run a port beside the oldest and newest torch, with its recipe's tests."""

import shlex
import sys
from collections.abc import Sequence
from pathlib import Path

from ..build import process
from ..progress import say
from . import preparation
from .recipes import Recipe


def run(built: Sequence[Path], recipe: Recipe, top: Path) -> None:
    """The report goes beside the files, where `keel index` finds it."""
    report = built[0].with_name(f"matrix-{built[0].stem}.json")
    command: list[object] = [
        sys.executable,
        "-m",
        "torchkeel_kit",
        "matrix",
        *built,
        "--report",
        report,
    ]
    if recipe.test_needs_gpu and not preparation.has_gpu():
        say("its tests need a GPU, so it is only loaded")
    elif test := recipe.test_command:
        for name, folder in ("{source}", top), ("{recipes}", recipe.folder):
            test = test.replace(name, shlex.quote(str(folder)))
        command += ["--test", test, *(f"--test-requires={one}" for one in recipe.test_requires)]
    process.run(command, "testing the port")
