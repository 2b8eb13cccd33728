"""Says whose each file is that the compilers and the linker have read."""

import hashlib
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import msgspec

from .. import resources, vendor
from ..conda import installed
from . import Part, of_conda, texts_of

_LICENCE = re.compile(r"(?i)(licen[cs]e|copying|unlicense)([-._].*)?")
# What is in such a folder is somebody else's, with or without a licence.
_OF_OTHERS = re.compile(r"(?i)(third|3rd)[-_]?party|vendor(ed)?|extern(al)?s?|_?deps")
# The audit and the repair see to these, and they are not compiled in.
_SHARED = re.compile(r".*\.so[\d.]*")
# The toolchain's packages that have code for the library: libstdc++.a, and the GPUs' runtimes.
_RUNTIMES = re.compile(r"lib(stdcxx|gcc)-devel_.*|cuda-(cudart-static|cccl)_.*|rocm-device-libs")


@dataclass(frozen=True)
class Places:
    project: Path
    build: Path
    # The environment of host-requires.
    host: Path | None
    # The compiler's environment.
    toolchain: Path
    # Folders that are accounted for otherwise: the pinned headers, and the compiler's own.
    known: Sequence[Path]


def in_rules(paths: Iterable[Path], start: Path) -> set[Path]:
    """The files that these rules for make depend on. Relative ones are from `start`."""
    rules = " ".join(os.fsdecode(path.read_bytes()) for path in paths if path.is_file())
    names = {*re.findall(r"(?:\\ |[^\s\\])+", rules)}
    return {start / name.replace("\\ ", " ") for name in names if not name.endswith(":")}


def _real(path: Path) -> Path:
    return Path(os.path.realpath(path))


@cache
def _licences(folder: Path) -> list[Path]:
    return sorted(p for p in folder.iterdir() if _LICENCE.fullmatch(p.name) and p.is_file())


def _owner_within(top: Path, file: Path) -> Path | None:
    """The folder of somebody else's code that `file` is in."""
    parts = file.relative_to(top).parts
    folders = [top.joinpath(*parts[:depth]) for depth in range(1, len(parts))]
    if licensed := next(filter(_licences, reversed(folders)), None):
        return licensed
    marked = next((d for d, part in enumerate(parts[:-1]) if _OF_OTHERS.fullmatch(part)), None)
    return None if marked is None else top.joinpath(*parts[: marked + 2])


def _owner_outside(file: Path) -> Path:
    """A library's top folder, if that has a licence."""
    return next(filter(_licences, file.parents[:3]), file if file.suffix == ".a" else file.parent)


def _loose(owner: Path, read: Iterable[Path]) -> Part:
    """Code that no package manager has described. Its hash is that of the files that were read."""
    total = hashlib.sha256()
    for digest in sorted(hashlib.sha256(file.read_bytes()).digest() for file in read):
        total.update(digest)
    name = owner.parent.name if owner.name in ("include", "src", "lib") else owner.name
    texts = texts_of(_licences(owner)) if owner.is_dir() else {}
    return Part(name.removesuffix("-src"), sha256=total.hexdigest(), texts=texts)


def parts(read: Iterable[Path], places: Places) -> list[Part]:
    host = _real(places.host) if places.host else None
    known = [*map(_real, (*places.known, resources.PACKAGE, resources.CMAKE))]
    toolchain = _real(places.toolchain)
    if (toolchain / "conda-meta").is_dir():
        known.append(toolchain)
    # The inner one first.
    own = sorted(map(_real, (places.build, places.project)), key=lambda top: -len(top.parts))
    of_host, loose = set(), defaultdict(set)
    for file in {*map(_real, {*read})}:
        if _SHARED.fullmatch(file.name) or not file.is_file():
            continue
        if host and file.is_relative_to(host):
            of_host.add(file.relative_to(host).as_posix())
        elif not any(map(file.is_relative_to, known)):
            top = next(filter(file.is_relative_to, own), None)
            if owner := _owner_within(top, file) if top else _owner_outside(file):
                loose[owner].add(file)
    found = [of_conda(p) for p in (installed.packages(host) if host else ()) if p.files & of_host]
    return [*found, *_runtimes(toolchain), *(_loose(o, files) for o, files in loose.items())]


def _runtimes(toolchain: Path) -> list[Part]:
    packages = [p for p in installed.packages(toolchain) if _RUNTIMES.fullmatch(p.name)]
    # Beside a gcc for aarch64, an nvcc for x86-64 brings runtimes that nothing is linked with.
    crosses = any(package.name.endswith("linux-aarch64") for package in packages)
    found = []
    for package in packages:
        part, is_foreign = of_conda(package), crosses and package.name.endswith("linux-64")
        if package.name.startswith("lib"):
            if is_foreign:
                continue
            kept = [*toolchain.glob("share/licenses/gcc/*")]
        else:
            kept = [resources.LICENCES / "cuda-runtime.txt"] * package.name.startswith("cuda")
        if is_foreign and "cudart" in package.name:
            pin = vendor.pin("cuda-runtime")
            purl = f"pkg:pypi/{pin.wheel}@{pin.version}"
            part = Part(pin.wheel, pin.version, pin.sha256, part.licence, purl=purl)
        found.append(msgspec.structs.replace(part, texts=texts_of(kept) or part.texts))
    return found
