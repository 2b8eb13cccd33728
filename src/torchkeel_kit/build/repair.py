"""Gives a wheel its manylinux tag, and checks that its device code came through untouched."""

import hashlib
import sys
import tempfile
import zipfile
from io import BytesIO
from pathlib import Path

from auditwheel import lddtree

from .. import backends, toolchains
from ..artifacts import elf, gpu, sonames
from ..artifacts.window import Window
from ..errors import KeelError
from . import frontend, process

# torch brings these, and has loaded them before any extension is.
_TORCH_LIBRARIES = (
    *("libtorch*.so", "libc10*.so", "libgomp.so*"),
    *(pattern for backend in backends.ALL.values() for pattern in backend.left_to_torch),
)

# It repairs a wheel of any architecture, but offers only the tags of the machine's.
_AUDITWHEEL = """\
import sys; del sys.path[0]
import platform
platform.machine = lambda: {!r}
from auditwheel.main import main
sys.exit(main())
"""
_TOO_NEW = (
    "A shared C++ library of conda-forge usually needs a later libstdc++ than a wheel may. "
    "Take its static or header-only package, or compile it in the project."
)


def repair(raw: Path, out: Path, architecture: str, path: str, host: Path | None) -> Path:
    """`out` is a folder without wheels, `path` a PATH that has patchelf, and `host` the environment
    of host-requires."""
    tag = toolchains.manylinux_tag(architecture)
    command = [
        sys.executable,
        "-c",
        _AUDITWHEEL.format(architecture),
        "repair",
        "--plat",
        tag,
        "--only-plat",
    ]
    command += [f"--exclude={library}" for library in _TORCH_LIBRARIES]
    variables = {"PATH": path, **frontend.reproducible()}
    if host:
        variables["LD_LIBRARY_PATH"] = str(host / "lib")
    process.run(
        [*command, "-w", out, raw],
        f"repair for {tag}",
        variables,
        quiet=True,
        remedy=_TOO_NEW if host and (host / "lib").exists() else "",
        diagnose=lambda: _check_dependencies(raw, host),
    )
    (repaired,) = out.glob("*.whl")
    check_device_code(raw, repaired)
    return repaired


def check_device_code(raw: Path, repaired: Path) -> None:
    after = _device_code(repaired)
    for library, digest in _device_code(raw).items():
        if after.get(library) != digest:
            raise KeelError(
                f"patchelf changed the device code in {library} while bundling a dependency. "
                "Link that dependency statically."
            )


def _check_dependencies(wheel: Path, host: Path | None) -> None:
    """auditwheel blames "too-recent versioned symbols" for a library that it can't find."""
    with tempfile.TemporaryDirectory() as folder, zipfile.ZipFile(wheel) as archive:
        archive.extractall(folder)
        for path in filter(Path.is_file, Path(folder).rglob("*")):
            with path.open("rb") as file:
                if file.read(len(elf.MAGIC)) != elf.MAGIC:
                    continue
            needs = lddtree.ldd(path, exclude=frozenset(_TORCH_LIBRARIES)).libraries
            lost = [name for name, found in needs.items() if not found.realpath]
            lost = [name for name in lost if not sonames.TOOLCHAIN.match(name)]
            if lost := [name for name in lost if not (host and (host / "lib" / name).exists())]:
                raise KeelError(
                    f"{path.relative_to(folder)} needs {', '.join(lost)}, which can't be found to "
                    "go into the wheel. Name its package in host-requires, put its folder on "
                    "LD_LIBRARY_PATH, or link it statically."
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
