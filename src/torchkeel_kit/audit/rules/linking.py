"""What it bundles and links that it should leave to torch or the host."""

import re
from collections.abc import Iterator

from ...artifacts import sonames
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


def _string_abi(subject: Subject) -> Iterator[Finding]:
    for library, use in subject.own_uses.items():
        names = [symbol.name for symbol in library.elf.imports]
        # torch has no function that takes the old string, which is mangled as `Ss`.
        absent = any(_OLD_STRING.search(n) and not abi.exported_by(n) for n in use.unstable)
        is_old = any(name.startswith(("_ZNSs", "_ZNKSs")) for name in names) or absent
        if use.unstable and is_old and not any("__cxx11" in name for name in names):
            yield finding(
                "old-string-abi",
                f"{library.path} calls torch with the old std::string, which no known torch has. "
                "Build it without -D_GLIBCXX_USE_CXX11_ABI=0.",
                lenient=not subject.always_loads(library) or not subject.declared_minors,
            )


RULES = (_bundled, _rpath, _linked, _borrowed, _torch_python, _string_abi)
