"""Copies a project's sources for a tool that would take its environments and outputs as well."""

import os
import shutil
from pathlib import Path

from ..provenance.source import git

_NOT_SOURCES = shutil.ignore_patterns(".git", ".pixi", ".venv", "__pycache__")
_OUTPUTS = ("build", "dist")


def stage(project: Path, other: Path, into: Path) -> Path:
    """Copies a folder that holds both `project` and `other` to `into`, and returns that folder.

    It is the project's repository without what git ignores. For a project that git doesn't track,
    it is the smallest such folder.
    """
    if git(project, "ls-files"):
        top = Path(git(project, "rev-parse", "--show-toplevel").removesuffix("\n"))
        if other.is_relative_to(top):
            listed = git(top, "ls-files", "-z", "--cached", "--others", "--exclude-standard")
            _copy(top, list(filter(None, listed.split("\0"))), into)
            return top
    top = Path(os.path.commonpath([project, other]))
    names = {path.name for path in top.iterdir() if not into.is_relative_to(path)}
    _copy(top, sorted(names - {*_OUTPUTS} - _NOT_SOURCES(top, [*names])), into)
    return top


def _copy(top: Path, names: list[str], into: Path) -> None:
    for name in dict.fromkeys(names):
        source, target = top / name, into / name
        target.parent.mkdir(parents=True, exist_ok=True)
        if source.is_symlink() or source.is_file():
            shutil.copy2(source, target, follow_symlinks=False)
        elif source.is_dir():
            shutil.copytree(source, target, symlinks=True, ignore=_NOT_SOURCES)
