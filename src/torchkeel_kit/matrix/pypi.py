"""Environments with torch from PyPI or another index, made by uv."""

import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from .. import cache, conda, index_config, releases, toolchains
from ..errors import KeelError
from ..progress import step
from . import emulation
from .process import SetupError, set_up


def _emulated(python: str, architecture: str) -> Path:
    def fill(prefix: Path) -> None:
        with step(f"installing Python {python} for {architecture}"):
            emulation.install_python(prefix, python, architecture)

    try:
        name = f"{python}-{architecture}-{toolchains.install('qemu').name}"
        return cache.ensure(cache.root() / "pythons" / name, fill) / "bin" / "python"
    except KeelError as error:
        raise SetupError(str(error)) from error


def interpreter(python: str, emulated: str | None = None) -> Path:
    """A CPython of this minor version: the machine's if uv finds one, else conda-forge's."""
    if emulated:
        return _emulated(python, emulated)
    if python == "{}.{}".format(*sys.version_info):
        return Path(sys.executable)
    search = index_config.uv("python", "find", "--system", "--no-project", f"cpython@{python}")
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


def create(prefix: Path, python: str, emulated: str | None = None) -> None:
    program = interpreter(python, emulated)
    set_up(
        f"make a Python {python} environment",
        index_config.uv("venv", "--quiet", "--no-project", "--python", program, prefix),
    )


def latest_torch(index: str | None) -> str:
    """The newest release that the index has now, whether or not the kit has facts on it."""
    python = releases.release(releases.minors()[-1]).python
    with tempfile.NamedTemporaryFile("w", suffix=".in") as wanted:
        print("torch", file=wanted, flush=True)
        command = index_config.uv(
            "pip", "compile", "--no-deps", "--refresh-package=torch", wanted.name
        )
        command += ["--python", interpreter(python), *(["--index", index] if index else [])]
        variables = {**os.environ, **index_config.for_uv(own_index=bool(index))}
        output = set_up("find the latest torch", command, variables)
    found = re.search(r"^torch==(\d+\.\d+\.\d+)", output, re.MULTILINE)
    if found is None:
        raise SetupError(f"could not find the latest torch: uv said {output!r}")
    return found[1]


def install(prefix: Path, requirements: Sequence[str | Path], *options: str | Path) -> None:
    python = prefix / "bin" / "python"
    what = "install " + ", ".join(r.name if isinstance(r, Path) else r for r in requirements)
    command = index_config.uv("pip", "install", "--quiet", "--python", python, "--no-sources")
    variables = {**os.environ, **index_config.for_uv(own_index="--index" in options)}
    try:
        set_up(what, [*command, *options, "--", *requirements], variables)
    except SetupError as error:
        # pip bears with more than uv does, such as an extra index that is down.
        pip = index_config.pip()
        if not pip or options or "Failed to fetch" not in str(error):
            raise
        command = [*pip, "--python", python, "install", "--quiet", "--no-user"]
        set_up(what, [*command, "--", *requirements], index_config.for_pip())
