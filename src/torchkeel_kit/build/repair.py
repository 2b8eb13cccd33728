"""Gives a wheel its manylinux tag, and checks that its device code came through untouched."""

import hashlib
import sys
import tempfile
import zipfile
from io import BytesIO
from pathlib import Path

from auditwheel import lddtree

from .. import backends, toolchains
from ..artifacts import elf, gpu
from ..artifacts.window import Window
from ..errors import KeelError
from . import frontend, process

# torch brings these, and has loaded them before any extension is.
_TORCH_LIBRARIES = (
    *("libtorch*.so", "libc10*.so", "libgomp.so*"),
    *(pattern for backend in backends.ALL.values() for pattern in backend.left_to_torch),
)


def repair(raw: Path, out: Path, architecture: str, path: str) -> Path:
    """`out` is a folder without wheels, and `path` a PATH that has patchelf."""
    tag = toolchains.manylinux_tag(architecture)
    command = [sys.executable, "-m", "auditwheel", "repair", "--plat", tag, "--only-plat"]
    command += [f"--exclude={library}" for library in _TORCH_LIBRARIES]
    variables = {"PATH": path, **frontend.reproducible()}
    process.run(
        [*command, "-w", out, raw],
        f"repair for {tag}",
        variables,
        quiet=True,
        diagnose=lambda: _check_dependencies(raw),
    )
    (repaired,) = out.glob("*.whl")
    after = _device_code(repaired)
    for library, digest in _device_code(raw).items():
        if after.get(library) != digest:
            raise KeelError(
                f"auditwheel changed the device code in {library} while bundling a dependency. "
                "Link that dependency statically."
            )
    return repaired


def _check_dependencies(wheel: Path) -> None:
    """auditwheel blames "too-recent versioned symbols" for a library that it can't find."""
    with tempfile.TemporaryDirectory() as folder, zipfile.ZipFile(wheel) as archive:
        archive.extractall(folder)
        for path in filter(Path.is_file, Path(folder).rglob("*")):
            with path.open("rb") as file:
                if file.read(len(elf.MAGIC)) != elf.MAGIC:
                    continue
            needs = lddtree.ldd(path, exclude=frozenset(_TORCH_LIBRARIES)).libraries
            if lost := [name for name, found in needs.items() if not found.realpath]:
                raise KeelError(
                    f"{path.relative_to(folder)} needs {', '.join(lost)}, which can't be found to "
                    "go into the wheel. Put its folder on LD_LIBRARY_PATH, or link it statically."
                )


def _device_code(wheel: Path) -> dict[str, tuple[int, str]]:
    """The place and digest of each section of device code, which patchelf is known to corrupt."""
    found = {}
    with zipfile.ZipFile(wheel) as archive:
        for name in archive.namelist():
            data = archive.read(name)
            if data.startswith(elf.MAGIC):
                for section, start, end in elf.read(Window(BytesIO(data))).sections:
                    if gpu.DEVICE_SECTION.match(section):
                        digest = hashlib.sha256(data[start:end]).hexdigest()
                        found[f"{name} ({section})"] = start, digest
    return found
