"""What it bundles and links that it should leave to torch or the host."""

import re
from collections.abc import Iterator

from ...artifacts import sonames
from ...artifacts.model import Binary
from ...releases import exports
from .. import abi
from ..findings import Finding, finding, some
from ..subject import Subject

_RELOCATABLE = ("$ORIGIN", "${ORIGIN}")
_TORCH_PYTHON = "libtorch_python.so"
_OLD_STRING = re.compile(r"(?:RK|[EOR])Ss")
_BUNDLED = (
    ("bundled-torch", sonames.TORCH, "a second copy of torch can't share tensors or operators"),
    ("bundled-driver", sonames.DRIVER, "a driver library must match the host's kernel module"),
    ("bundled-runtime", sonames.QUEUE_RUNTIME, "a second runtime can't use torch's streams"),
    ("bundled-openmp", sonames.OPENMP, "a second OpenMP runtime ignores torch.set_num_threads"),
)


def _bundled(subject: Subject) -> Iterator[Finding]:
    for code, pattern, harm in _BUNDLED:
        copies = [
            library.path
            for library in subject.artifact.libraries
            if pattern.match(library.name) or pattern.match(library.elf.soname or "")
        ]
        if copies:
            yield finding(
                code, f"It bundles {some(copies)}, and {harm}. Exclude it when repairing the build."
            )


def _rpath(subject: Subject) -> Iterator[Finding]:
    found = {
        binary.path: folders
        for binary in subject.artifact.binaries
        if (folders := [f for f in binary.elf.search_path if not f.startswith(_RELOCATABLE)])
    }
    if found:
        folders = [folder or "the current folder" for listed in found.values() for folder in listed]
        yield finding(
            "absolute-rpath",
            f"The RPATH of {some(found)} names {some(folders)}, so what loads depends on what a "
            "host keeps there. Link with paths from $ORIGIN alone.",
        )


def _linked(subject: Subject) -> Iterator[Finding]:
    libraries = subject.own_uses
    for code, pattern, remedy in (
        ("links-blas", sonames.BLAS, "It may clash with torch's own; call torch's GEMM instead"),
        ("links-libpython", sonames.PYTHON, "Many Pythons have none; leave its symbols undefined"),
    ):
        pairs = [
            (library.path, name)
            for library in libraries
            for name in library.elf.needed
            if pattern.match(name) and not pattern.match(library.name)
        ]
        if pairs:
            users, names = zip(*pairs, strict=True)
            yield finding(
                code,
                f"It links {some(names)}, in {some(users)}. {remedy}.",
                lenient=subject.artifact.format == "conda",
            )


def _borrowed(subject: Subject) -> Iterator[Finding]:
    # An unstable build is tied to one release anyway.
    found = {
        lib.path: use.borrowed
        for lib, use in subject.own_uses.items()
        if use.stable and use.borrowed
    }
    if found:
        symbols = sorted({symbol for names in found.values() for symbol in names})
        yield finding(
            "borrowed-std",
            f"It takes std:: symbols from libtorch, in {some(found)}: {some(symbols, 2)}. They are "
            "not torch's ABI, and a release may drop them. Link libstdc++ before torch, or link "
            "against a stub of torch.",
        )


def _torch_python(subject: Subject) -> Iterator[Finding]:
    is_for_any = any(tag.abi in ("abi3", "none") for tag in subject.artifact.tags)
    table = exports.table(_TORCH_PYTHON)
    for library, use in subject.own_uses.items():
        if _TORCH_PYTHON in library.elf.needed and (is_for_any or ".abi3." in library.name):
            yield finding(
                "links-torch-python",
                f"{library.path} is meant for every Python, but links {_TORCH_PYTHON}, which is "
                "built for one. Register operators with STABLE_TORCH_LIBRARY, and don't link it.",
                lenient=not any(map(table.minors_with, use.unstable)),
            )


def _has_old_strings(library: Binary, use: abi.Use) -> bool:
    """The old std::string is mangled as `Ss`, and the new one is in the namespace __cxx11."""
    names = [symbol.name for symbol in library.elf.imports]
    passed = any(_OLD_STRING.search(name) and not abi.exported_by(name) for name in use.unstable)
    used = bool(use.unstable) and any(name.startswith(("_ZNSs", "_ZNKSs")) for name in names)
    return passed or (used and not any("__cxx11" in name for name in names))


def _string_abi(subject: Subject) -> Iterator[Finding]:
    if found := [lib for lib, use in subject.own_uses.items() if _has_old_strings(lib, use)]:
        yield finding(
            "old-string-abi",
            f"It calls torch with the old std::string, in {some(lib.path for lib in found)}, and "
            "every known torch has the new one. Build without -D_GLIBCXX_USE_CXX11_ABI=0.",
            lenient=not (any(map(subject.always_loads, found)) and subject.declared_minors),
        )


RULES = (_bundled, _rpath, _linked, _borrowed, _torch_python, _string_abi)
