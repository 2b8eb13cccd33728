"""Writes the reports that options such as --report ask for, and never over anything else."""

import json
import re
import shutil
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from . import files
from .errors import InputError
from .masking import mask_values

# For each option, a name for its file, and how the file begins.
_KINDS = {
    "--report": ("report.json", re.compile(rb'\{\s*("schema": ?\d+,\s*)?"artifacts":')),
    "--junit": ("junit.xml", re.compile(rb"<\?xml[^>]*>\s*<testsuites")),
}
_ARTIFACT = re.compile(r"\.(whl|conda|tar\.(bz2|gz)|so(\.\d+)*)$")


def as_json(data: Any) -> str:
    return json.dumps(mask_values(data), indent=2) + "\n"


def check(targets: Mapping[str, Path | None], inputs: Iterable[Path]) -> None:
    """Refuses, before any work is done, an option's file that can't or mustn't be written."""
    taken = {path.resolve(): "an artifact of this call" for path in inputs}
    for option, target in targets.items():
        if target is None or _is_stream(target):
            continue
        if what := taken.get(target.resolve()) or _precious(option, target):
            raise InputError(
                f"{option} would write over {target}, which is {what}. Give the option a file "
                f"of its own, as in {option} {_KINDS[option][0]}."
            )
        taken[target.resolve()] = f"the file of {option}"
    for target in targets.values():
        if target and not _is_stream(target):
            target.parent.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=target.resolve().parent).close()


def _precious(option: str, target: Path) -> str | None:
    if target.is_dir():
        return "a folder"
    if _ARTIFACT.search(target.name) or _ARTIFACT.search(target.resolve().name):
        return "named as a package or a library"
    if not target.exists():
        return None
    with target.open("rb") as stream:
        head = stream.read(100)
    return None if not head or _KINDS[option][1].match(head) else "not an earlier report"


def _is_stream(target: Path) -> bool:
    """Such as a pipe or /dev/stdout, which is written to and not replaced."""
    is_descriptor = target.is_symlink() and target.parts[1:2] in (("dev",), ("proc",))
    return is_descriptor or (target.exists() and not (target.is_file() or target.is_dir()))


def write(target: Path, text: str) -> None:
    """An earlier report stays whole until this one is."""
    if _is_stream(target):
        with target.open("ab") as stream:
            stream.write(text.encode())
        return
    with files.replacing(target.resolve()) as draft:
        if target.exists():
            shutil.copymode(target, f"/dev/fd/{draft.fileno()}")
        draft.write(text.encode())
