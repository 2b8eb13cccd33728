"""Finds an environment's folders from what the user names."""

import os
import re
import shutil
from dataclasses import dataclass
from pathlib import Path

from ... import releases
from ...errors import InputError
from ...terminal import plain

_LIBRARY = re.compile(r"python(3\.\d+)t?")


@dataclass(frozen=True)
class Prefix:
    root: Path
    python: str
    # Its site-packages, and then any that it shares, in the order in which Python searches them.
    sites: list[Path]

    @property
    def is_conda(self) -> bool:
        return (self.root / "conda-meta").is_dir()


def find(word: str) -> Prefix:
    """`word` is an environment's folder or its Python. If it is empty, the active one is meant."""
    active = os.environ.get("VIRTUAL_ENV") or os.environ.get("CONDA_PREFIX")
    named = word or active or (".venv" if Path(".venv").is_dir() else "python3")
    path = Path(named if os.path.lexists(named) else shutil.which(named) or named).absolute()
    # A venv's Python is a link to another's, so a link is followed only outside environments.
    roots = [path] if path.is_dir() else [path.parent.parent, path.resolve().parent.parent]
    version = _LIBRARY.fullmatch(path.name) or _LIBRARY.fullmatch(path.resolve().name)
    for root in (
        roots if path.is_dir() or (path.name.startswith("python") and path.exists()) else ()
    ):
        if sites := _sites(root, version[1] if version else _configured_version(root)):
            python = next(
                found[1] for p in sites[0].parts[::-1] if (found := _LIBRARY.fullmatch(p))
            )
            return Prefix(root, python, [*sites, *_shared(root, python)])
    raise InputError(
        plain(f"{named} is not a Python environment. Name a venv, a conda prefix or its Python.")
    )


def _settings(root: Path) -> dict[str, str]:
    path = root / "pyvenv.cfg"
    lines = path.read_text(errors="replace").splitlines() if path.is_file() else []
    return {key.strip(): value.strip() for key, _, value in (x.partition("=") for x in lines)}


def _configured_version(root: Path) -> str | None:
    settings = _settings(root)
    return releases.minor_of(settings.get("version_info") or settings.get("version", "")) or None


def _sites(root: Path, python: str | None) -> list[Path]:
    """Of several Pythons under one root, the one that is asked for, or else the newest."""
    found: dict[str, list[Path]] = {}
    for pattern in ("local/lib/*/*-packages", "lib/*/*-packages", "lib64/*/*-packages"):
        for site in root.glob(pattern):
            # conda links python3.1 to python3.12, and a venv lib64 to lib.
            is_alias = site.parent.is_symlink() or site.parent.parent.is_symlink()
            if (version := _LIBRARY.fullmatch(site.parent.name)) and not is_alias:
                found.setdefault(version[1], []).append(site)
    return found.get(python or "") or found.get(max(found, key=releases.order, default=""), [])


def _shared(root: Path, python: str) -> list[Path]:
    settings = _settings(root)
    if settings.get("include-system-site-packages", "").lower() != "true":
        return []
    return _sites(Path(settings.get("home", "")).parent, python)
