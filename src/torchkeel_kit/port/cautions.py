"""What ties a package to some torch releases or CPUs, although its libraries load on all."""

import re
import zipfile
from collections.abc import Iterator

from .obstacles import Obstacle
from .setup_script import Declared

_REMEDY = "Change that line in the source, or with an edit in a recipe."
_SCRIPT = re.compile(rb"(?m)^[ \t]*@torch\.jit\.script\b(?!_)")
_CUDA_MAJOR = re.compile(rb"(?m)^[^#\n]*torch\.version\.cuda\.split")
_BETTER_CPU = re.compile(
    r"-m(?:avx|amx|fma|f16c|sse4|ssse3|bmi)\S*|-march=(?!native\b|nocona\b|x86-64(?!-v))\S+"
)


def _of_flags(declared: Declared) -> Iterator[Obstacle]:
    for extension in declared.extensions:
        given = extension.extra_compile_args
        flags = " ".join(given.get("cxx", ()) if isinstance(given, dict) else given)
        if found := _BETTER_CPU.findall(flags):
            message = f"with {' '.join(found)} it dies of SIGILL on a CPU that lacks those"
            yield Obstacle("setup.py", None, "needs-cpu", message, _REMEDY)


def find(declared: Declared, has_cuda: bool) -> Iterator[Obstacle]:
    yield from _of_flags(declared)
    checks = [(_SCRIPT, "torch 2.16 has no torch.jit.script")]
    if has_cuda:
        checks.append(
            (_CUDA_MAJOR, "it may refuse a torch of another CUDA major, which a port suits")
        )
    with zipfile.ZipFile(declared.wheel) as archive:
        for name in (name for name in archive.namelist() if name.endswith(".py")):
            text = archive.read(name)
            for pattern, message in checks:
                if found := pattern.search(text):
                    line = text.count(b"\n", 0, found.start()) + 1
                    yield Obstacle(name, line, "python-code", message, _REMEDY)
