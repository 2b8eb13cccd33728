"""Puts what was built into the user's folder, whole or not at all."""

import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path

from .. import files
from ..progress import say
from .finish import DEBUG


def keep(built: Sequence[Path], out: Path) -> list[Path]:
    """Copies each file, and its debug symbols. Prints where the files are."""
    kept = []
    for file in built:
        if (symbols := file.parent / DEBUG / file.stem).is_dir():
            target = out / DEBUG / file.stem
            target.parent.mkdir(exist_ok=True)
            with tempfile.TemporaryDirectory(prefix=".keel-", dir=target.parent) as draft:
                shutil.copytree(symbols, Path(draft, "new"), symlinks=True)
                kept.append(files.copy(file, out / file.name))
                if target.exists():
                    target.rename(Path(draft, "old"))
                Path(draft, "new").rename(target)
            say(f"its debug symbols are in {target}")
        else:
            kept.append(files.copy(file, out / file.name))
        print(kept[-1], flush=True)
    return kept
