"""Environments with torch from PyPI or another index, made by uv."""

import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from uv import find_uv_bin

from .. import cache, conda, index_config, releases
from ..errors import KeelError
from ..progress import step
from .process import SetupError, set_up


def _uv(*words: str | Path) -> list[str | Path]:
    # From the cache, so that the settings of the project in the current folder don't apply.
    cache.root().mkdir(parents=True, exist_ok=True)
    return [find_uv_bin(), "--directory", cache.root(), "--color", "never", "--quiet", *words]


def interpreter(python: str) -> Path:
    """A CPython of this minor version: the machine's if uv finds one, else conda-forge's."""
    if python == "{}.{}".format(*sys.version_info):
        return Path(sys.executable)
    search = _uv("python", "find", "--system", "--no-project", f"cpython@{python}")
    search.remove("--quiet")
    found = subprocess.run(search, capture_output=True, text=True, check=False)
    if found.returncode == 0:
        return Path(found.stdout.strip())

    def fill(prefix: Path) -> None:
        with step(f"installing Python {python}"):
            conda.create(prefix, [f"python={python}"])

    try:
        return cache.ensure(cache.root() / "pythons" / python, fill) / "bin" / "python"
    except KeelError as error:
        raise SetupError(str(error)) from error


def create(prefix: Path, python: str) -> None:
    set_up(
        f"make a Python {python} environment",
        _uv("venv", "--no-project", "--python", interpreter(python), prefix),
    )


def latest_torch(index: str | None) -> str:
    """The newest release that the index has now, whether or not the kit has facts on it."""
    python = releases.release(releases.minors()[-1]).python
    with tempfile.NamedTemporaryFile("w", suffix=".in") as wanted:
        print("torch", file=wanted, flush=True)
        command = _uv("pip", "compile", "--no-deps", "--refresh-package", "torch", wanted.name)
        command.remove("--quiet")
        command += ["--python", interpreter(python), *(["--index", index] if index else [])]
        output = set_up("find the latest torch", command, {**os.environ, **index_config.for_uv()})
    found = re.search(r"^torch==(\d+\.\d+\.\d+)", output, re.MULTILINE)
    if found is None:
        raise SetupError(f"could not find the latest torch: uv said {output!r}")
    return found[1]


def install(prefix: Path, requirements: Sequence[str | Path], *options: str | Path) -> None:
    command = _uv("pip", "install", "--python", prefix / "bin" / "python", *options)
    what = ", ".join(r.name if isinstance(r, Path) else r for r in requirements)
    set_up(
        f"install {what}", [*command, "--", *requirements], {**os.environ, **index_config.for_uv()}
    )
