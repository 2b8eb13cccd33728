"""The libstdc++ that wheels link first. cmake/KeelLink.cmake says why."""

import subprocess
from collections import defaultdict
from pathlib import Path

from .. import cache
from ..releases import order
from . import install

_SONAME = "libstdc++.so.6"
# The last versions of gcc 7, which is the pinned one.
_NEWEST = {"GLIBCXX": (3, 4, 24), "CXXABI": (1, 3, 11)}


def _old_symbols(readelf: str, library: Path) -> dict[str, tuple[str, str]]:
    """The kind of each that gcc 7 exported, and the last version that it had by then."""
    listed = subprocess.check_output([readelf, "--wide", "--dyn-syms", library], text=True)
    found = []
    for words in map(str.split, listed.splitlines()):
        if len(words) >= 8 and words[6] != "UND" and "@" in words[7]:
            name, _, version = words[7].replace("@@", "@").partition("@")
            family, _, number = version.rpartition("_")
            if family in _NEWEST and order(number) <= _NEWEST[family]:
                found.append((order(number), name, words[3], version))
    return {name: (kind, version) for _, name, kind, version in sorted(found)}


def _write_stub(programs: str, folder: Path) -> None:
    asked = subprocess.check_output([f"{programs}g++", f"-print-file-name={_SONAME}"], text=True)
    code, versions = [], defaultdict(list)
    for name, (kind, version) in _old_symbols(f"{programs}readelf", Path(asked.strip())).items():
        section = {"FUNC": ".text", "TLS": '.section .tbss,"awT"'}.get(kind, ".data")
        sort = {"FUNC": "function", "TLS": "tls_object"}.get(kind, "object")
        code.append(f"{section}\n.globl {name}\n.type {name}, %{sort}\n.size {name}, 8\n")
        code.append(f".balign 8\n{name}: .zero 8\n")
        versions[version].append(name)
    (folder / "stub.s").write_text("".join(code))
    nodes = (f"{version} {{ {'; '.join(names)}; }};\n" for version, names in versions.items())
    (folder / "stub.map").write_text("".join(nodes))
    (folder / "lib").mkdir()
    options = ["-shared", "-nostdlib", f"-Wl,-soname,{_SONAME},--version-script=stub.map"]
    command = [f"{programs}gcc", *options, "stub.s", "-o", f"lib/{_SONAME}"]
    subprocess.run(command, cwd=folder, check=True)


def find(architecture: str, programs: str) -> Path:
    """`programs` is the path of that architecture's gcc, up to its last dash.

    Only x86-64 has a package of it. Elsewhere a stub has the symbols that it would.
    """
    if architecture == "x86_64":
        folder = install("libstdcxx", dependencies=False)
    else:
        place = cache.root() / "toolchains" / f"libstdcxx-{cache.key(programs, _NEWEST)}"
        folder = cache.ensure(place, lambda into: _write_stub(programs, into))
    return folder / "lib" / _SONAME
