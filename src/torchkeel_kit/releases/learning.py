"""Records a torch release: in the kit's own data, or for this user, with `keel audit --learn`."""

import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from .. import cache, conda, releases
from ..artifacts import elf
from ..artifacts.window import Window
from ..errors import InputError
from ..matrix import pypi, recording
from ..progress import say, step
from . import exports, names
from .symbols import is_python

_PYTHONS = ("3.10", "3.11", "3.12", "3.13", "3.14")


def record(minor: str, python: str | None) -> None:
    """Writes all facts on `minor` into `releases.DATA`."""
    recording.record(minor, python)
    record_names(minor)


def record_names(minor: str) -> None:
    facts = json.loads((releases.DATA / f"{minor}.json").read_text())
    with (
        step(f"reading the Python code of torch {facts['version']}"),
        tempfile.TemporaryDirectory(dir=cache.root()) as folder,
    ):
        prefix, site = Path(folder, "env"), Path(folder, "site")
        pypi.create(prefix, facts["python"])
        pypi.install(prefix, [f"torch=={facts['version']}"], "--no-deps", "--target", site)
        exports.fresh_table(names.TABLE).write_with(minor, names.of_package(site))


def record_pythons() -> None:
    """Writes which functions of its C interface each CPython exports."""
    for python in _PYTHONS:
        with tempfile.TemporaryDirectory() as folder:
            conda.create(Path(folder), [f"python={python}"], dependencies=False)
            with Path(folder, "bin", f"python{python}").open("rb") as stream:
                symbols = [*filter(is_python, elf.read(Window(stream)).exports)]
        exports.fresh_table(exports.PYTHON).write_with(python, symbols)


def learn(minor: str) -> str:
    """Returns the version that it learned. What was learned before stays until this has worked."""
    oldest = releases.minors()[0]
    if not re.fullmatch(r"\d{1,3}\.\d{1,3}", minor):
        raise InputError(f"--learn: {minor!r} is not a minor release. Write it as in 2.17.")
    if releases.order(minor) < releases.order(oldest):
        raise InputError(f"--learn: keel judges torch {oldest} and later. Name such a release.")
    target = releases.learned() / minor
    say(f"installing torch {minor} to measure it, which downloads several GB")
    with cache.locked(target), tempfile.TemporaryDirectory(dir=target.parent) as scratch:
        draft = Path(scratch, minor)
        # In a process of its own, to which the draft is all of the kit's data.
        command = [sys.executable, "-m", __package__, minor]
        variables = {**os.environ, releases.DRAFT_VARIABLE: str(draft)}
        done = subprocess.run(command, env=variables, capture_output=True, text=True, check=False)
        if done.returncode != 0:
            cause = " ".join(done.stderr.rpartition("keel: error: ")[2].split())[-1000:]
            raise InputError(f"could not learn torch {minor}: {cause}")
        version = str(json.loads((draft / f"{minor}.json").read_text())["version"])
        shutil.rmtree(target, ignore_errors=True)
        draft.rename(target)
    return version
