"""Facts about each torch release as PyPI ships it for Linux.

`python -m torchkeel_kit.releases VERSION` records a release in `data/`, and `keel audit --learn` in
a folder of the user's that has the same form. Those are of x86-64; another architecture's are in a
folder within. CMake's configure step imports this module, so it uses the standard library alone.
"""

import functools
import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..errors import InputError

SCHEMA = 1
ARCHITECTURE = "x86_64"
# Set for the process that learns a release.
DRAFT_VARIABLE = "_KEEL_RELEASE_DRAFT"
DATA = Path(os.environ.get(DRAFT_VARIABLE) or Path(__file__).parent / "data")
MISMATCH = "is of another version of keel. Install torchkeel-kit again, from where you got it."

# PyPI has no torch for XPU to record. All of these are in torch's shim_xpu.h from 2.9 on.
XPU_SHIMS = (
    *("aoti_torch_create_xpu_guard", "aoti_torch_delete_xpu_guard"),
    *("aoti_torch_create_xpu_stream_guard", "aoti_torch_delete_xpu_stream_guard"),
    *("aoti_torch_get_current_xpu_device", "aoti_torch_set_current_xpu_device"),
    *("aoti_torch_get_current_xpu_stream", "aoti_torch_get_current_sycl_queue"),
    "aoti_torch_xpu_guard_set_index",
)


@dataclass(frozen=True)
class Provided:
    """A library that torch or one of its dependencies installs."""

    # From site-packages.
    path: str
    # After `import torch`: "global" (it serves any library), "local" (it serves those that name it
    # in DT_NEEDED) or "no" (only an RPATH finds it).
    loaded: str
    needed: list[str]
    versions: list[str]


@dataclass(frozen=True)
class Release:
    """The newest patch of a minor release."""

    version: str
    cuda: str | None
    # The Python that the matrix pairs it with, and all that it has wheels for.
    python: str
    pythons: list[str]
    libraries: dict[str, Provided]

    @property
    def minor(self) -> str:
        return minor_of(self.version)


def minor_of(version: str) -> str:
    return ".".join(version.split(".")[:2])


def order(version: str) -> tuple[int, ...]:
    """A sort key for versions made of numbers."""
    return tuple(map(int, version.split(".")))


def minors() -> list[str]:
    """The known minor releases, oldest first."""
    return list(_listed())


@functools.cache
def _listed() -> list[str]:
    return sorted({*(path.stem for path in DATA.glob("*.json")), *learned_folders()}, key=order)


def learned() -> Path:
    """Where the releases that the user had keel learn are kept, each in a folder of its own."""
    home = os.environ.get("XDG_DATA_HOME") or Path.home() / ".local" / "share"
    return Path(home, "keel", f"releases-{SCHEMA}")


@functools.cache
def learned_folders() -> dict[str, Path]:
    """Those in use, by minor release. The kit's own facts count unless theirs is a later patch."""
    found = {}
    for folder in () if DRAFT_VARIABLE in os.environ else learned().glob("[0-9]*.*[0-9]"):
        minor = folder.name
        try:
            version = order(json.loads((folder / f"{minor}.json").read_text())["version"])
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise InputError(f"{folder} is damaged. Delete it, and learn it again.") from error
        own = DATA / f"{minor}.json"
        if not own.exists() or order(json.loads(own.read_text())["version"]) < version:
            found[minor] = folder
    return found


def shims(minor: str) -> dict[str, frozenset[str]]:
    """By SONAME, the stable C shims that every patch of this minor release exports."""
    return {
        soname: frozenset(names) for soname, names in _stored(minor, ARCHITECTURE)["shims"].items()
    }


def folder_of(architecture: str) -> Path:
    return DATA if architecture == ARCHITECTURE else DATA / architecture


def has(minor: str, architecture: str) -> bool:
    """Whether a known release is recorded for that architecture too."""
    return architecture == ARCHITECTURE or (folder_of(architecture) / f"{minor}.json").is_file()


@functools.cache
def release(minor: str, architecture: str = ARCHITECTURE) -> Release:
    facts = _stored(minor, architecture)
    libraries = {name: Provided(**entry) for name, entry in facts["libraries"].items()}
    return Release(facts["version"], facts["cuda"], facts["python"], facts["pythons"], libraries)


@functools.cache
def _stored(minor: str, architecture: str) -> Any:
    if minor not in minors():
        raise InputError(
            f"this keel has no facts on torch {minor}. Choose from {', '.join(minors())}, "
            f"or run `keel audit --learn {minor}` if it is a later release."
        )
    learnt = learned_folders().get(minor) if architecture == ARCHITECTURE else None
    facts = json.loads(((learnt or folder_of(architecture)) / f"{minor}.json").read_text())
    if facts["schema"] != SCHEMA:
        raise InputError(f"{DATA} {MISMATCH}")
    return facts
