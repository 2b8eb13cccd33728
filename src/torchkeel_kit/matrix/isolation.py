"""Keeps the caller's Python settings and the host's CUDA toolkit out of a test environment.

A toolkit in the loader's cache supplies runtimes that a user's machine lacks, and so hides faults.
The loader searches LD_LIBRARY_PATH before its cache and gives up at a file that is no library. So
an empty file there, for each toolkit library that the environment doesn't have itself, hides the
host's copy from every process of the cell. The driver stays visible.
"""

import os
import re
import shutil
import subprocess
from collections.abc import Iterable
from pathlib import Path

from ..artifacts import sonames

_SCRUBBED = re.compile(
    r"PYTHON(?!UNBUFFERED)\w+|VIRTUAL_ENV|CONDA_PREFIX|LD_PRELOAD|CUDA_(HOME|PATH|ROOT)|KEEL_DEVICE"
)
_HIDDEN = "hidden-cuda"


def _cached_libraries() -> set[str]:
    program = shutil.which("ldconfig", path=f"{os.environ.get('PATH', '')}:/sbin:/usr/sbin")
    if program is None:
        return set()
    listing = subprocess.run([program, "-p"], capture_output=True, check=False).stdout
    return {os.fsdecode(name) for name in re.findall(rb"^\t(\S+) ", listing, re.MULTILINE)}


def _toolkit(names: Iterable[str]) -> set[str]:
    return set(filter(sonames.CUDA_TOOLKIT.match, names))


def variables(prefix: Path) -> dict[str, str]:
    """The variables under which a cell runs in the environment at `prefix`, as it is now."""
    # Containers often reach the driver through LD_LIBRARY_PATH, so its files are kept.
    folders = filter(None, os.environ.get("LD_LIBRARY_PATH", "").split(os.pathsep))
    listed = [path for folder in folders for path in Path(folder).absolute().glob("lib*.so*")]
    drivers = {path.name: path for path in reversed(listed) if sonames.DRIVER.match(path.name)}
    own = _toolkit(name for _, _, names in os.walk(prefix) for name in names if ".so" in name)
    hidden = prefix.with_name(_HIDDEN)
    shutil.rmtree(hidden, ignore_errors=True)
    hidden.mkdir()
    for name in _toolkit(_cached_libraries()) - own:
        (hidden / name).touch()
    for name, path in drivers.items():
        (hidden / name).symlink_to(path)
    return {
        **{name: value for name, value in os.environ.items() if not _SCRUBBED.fullmatch(name)},
        "PATH": f"{prefix / 'bin'}{os.pathsep}{os.environ.get('PATH', os.defpath)}",
        "LD_LIBRARY_PATH": str(hidden),
        "PYTHONNOUSERSITE": "1",
    }


def from_host(mapped: Iterable[str], prefix: Path) -> list[str]:
    """The toolkit libraries among `mapped` that came from outside the environment.

    This catches what hiding can't: an absolute RPATH, or a name that the environment also has.
    """
    inside = prefix.resolve()
    paths = (Path(path) for path in mapped)
    return sorted(
        str(p) for p in paths if sonames.CUDA_TOOLKIT.match(p.name) and inside not in p.parents
    )


def explain(output: str) -> str:
    """Rewrites the loader's complaint about a hiding file to say what it means."""
    return re.sub(
        rf"/[^\n:]*/{_HIDDEN}/([^\s:/]+): file too short",
        r"\1: cannot open shared object file (the host's own copy is hidden)",
        output,
    )
