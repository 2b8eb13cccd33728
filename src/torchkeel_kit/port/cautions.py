"""What in a package's Python ties it to some torch releases, although its libraries load on all."""

import re
import zipfile
from collections.abc import Iterator
from pathlib import Path

from .obstacles import Obstacle

_REMEDY = "Change that line in the source, or with an edit in a recipe."
_SCRIPT = re.compile(rb"(?m)^[ \t]*@torch\.jit\.script\b(?!_)")
_CUDA_MAJOR = re.compile(rb"(?m)^[^#\n]*torch\.version\.cuda\.split")


def find(wheel: Path, has_cuda: bool) -> Iterator[Obstacle]:
    checks = [(_SCRIPT, "torch 2.16 has no torch.jit.script")]
    if has_cuda:
        checks.append(
            (_CUDA_MAJOR, "it may refuse a torch of another CUDA major, which a port suits")
        )
    with zipfile.ZipFile(wheel) as archive:
        for name in (name for name in archive.namelist() if name.endswith(".py")):
            text = archive.read(name)
            for pattern, message in checks:
                if found := pattern.search(text):
                    line = text.count(b"\n", 0, found.start()) + 1
                    yield Obstacle(name, line, "python-code", message, _REMEDY)
