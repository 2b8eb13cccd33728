"""What the dynamic loader would find on this machine, and the torch that an environment has."""

import functools
import os
import platform
import re
import shutil
import subprocess
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from ... import releases
from ...artifacts import elf, sonames
from ...artifacts.window import DamagedError, Window
from ...progress import say
from ...releases import Provided
from .. import targets
from ..targets import Target
from .prefix import Prefix

_GLOBAL = "libtorch_global_deps.so"
_LOADED = (_GLOBAL, "libtorch_python.so", "libtorch.so", "libtorch_cpu.so", "libc10.so")


class Machine:
    def __init__(self, prefix: Prefix) -> None:
        self._prefix = prefix
        variable = os.environ.get("LD_LIBRARY_PATH", "").split(os.pathsep)
        # conda's Python has an RPATH, which serves all that it loads.
        self._folders = [
            *map(Path, filter(None, variable)),
            *[prefix.root / "lib"] * prefix.is_conda,
        ]
        self._read = functools.cache(_read)

    def locate(
        self, user: Path, name: str, *, upgraded: bool = False
    ) -> tuple[Path, elf.Elf] | None:
        """The library that `user` gets for `name`. If `upgraded`, not from what torch brought."""
        brought = [site / top for site in self._prefix.sites for top in ("torch", "nvidia")]
        for path in self._candidates(user, name):
            if (found := self._read(path)) and found.is_library:
                is_ours = found.architecture == getattr(self._read(user), "architecture", None)
                is_gone = sonames.TORCH.match(name) or any(
                    path.resolve().is_relative_to(folder.resolve()) for folder in brought
                )
                if is_ours and not (upgraded and is_gone):
                    return path, found
        return None

    def has(self, soname: str) -> bool:
        """Whether the loader finds it with no RPATH. Without a version, any version will do."""
        listed = any(name.startswith(soname) for name in _cached())
        return listed or any((folder / soname).exists() for folder in self._folders)

    def _candidates(self, user: Path, name: str) -> Iterator[Path]:
        for entry in getattr(self._read(user), "search_path", ()):
            for origin in dict.fromkeys([user.parent, user.resolve().parent]):
                if (
                    folder := Path(str(origin).join(re.split(r"\$\{?ORIGIN\}?", entry)))
                ).is_absolute():
                    yield folder / name
        yield from (folder / name for folder in self._folders)
        yield from _cached().get(name, ())

    def torch(self, version: str, site: Path) -> Target:
        """From its own libraries, so it may be any build of any release."""
        folder, pythons = site / "torch" / "lib", (self._prefix.python,)
        minor = releases.minor_of(version)
        if not self._read(folder / "libtorch_cpu.so"):  # as where torch is built from its source
            say(f"{folder} has no libtorch_cpu.so, so PyPI's torch {minor} stands in for it")
            recorded_target = targets.of_release(minor, platform.machine())
            return replace(recorded_target, version=version, pythons=pythons, is_installed=True)
        roots = {name: folder / name for name in _LOADED}
        is_known = minor in releases.minors()
        recorded = targets.of_release(minor, platform.machine()).libraries if is_known else {}
        # Its Python code loads a few more.
        roots |= {n: site / entry.path for n, entry in recorded.items() if entry.loaded != "no"}
        loaded = self._closure(roots)
        shared = {*self._closure({_GLOBAL: folder / _GLOBAL})}
        shared |= {name for name, entry in recorded.items() if entry.loaded == "global"}
        present = [*folder.glob("lib*.so*"), *site.glob("nvidia/*/lib/lib*.so*")]
        libraries = {p.name: Provided(str(p.relative_to(site)), "no", [], []) for p in present}
        paths = {path.name: path for path in present}
        for name, (path, library) in loaded.items():
            how, paths[name] = "global" if name in shared else "local", path
            libraries[name] = Provided(
                os.path.relpath(path, site), how, [*library.needed], [*library.versions_defined]
            )

        def exports(soname: str, symbol: str) -> bool:
            return symbol in getattr(self._read(paths[soname]), "exports", ())

        return targets.Target(
            version, libraries, exports, pythons, _cuda_of(site), is_installed=True
        )

    def _closure(self, roots: dict[str, Path]) -> dict[str, tuple[Path, elf.Elf]]:
        found = {n: (path, library) for n, path in roots.items() if (library := self._read(path))}
        queue = list(found.values())
        for path, library in queue:  # It grows as we go.
            for name in library.needed:
                is_new = name not in found and not sonames.is_system(name)
                if is_new and (located := self.locate(path, name)):
                    found[name] = located
                    queue.append(located)
        return found


def _cuda_of(site: Path) -> str | None:
    path = site / "torch" / "version.py"
    text = path.read_text(errors="replace") if path.is_file() else ""
    found = re.search(r"^cuda\b.*= ['\"]([\d.]+)", text, re.MULTILINE)
    return found[1] if found else None


def _read(path: Path) -> elf.Elf | None:
    if not os.path.isfile(path):  # noqa: PTH113 (it also bears with a name that is too long)
        return None
    try:
        with path.open("rb") as stream:
            return elf.read(Window(stream))
    except (OSError, DamagedError):
        return None


@functools.cache
def _cached() -> dict[str, list[Path]]:
    """The loader's cache of the machine's libraries."""
    program = shutil.which("ldconfig", path="/sbin:/usr/sbin:/usr/bin")
    listing = (
        subprocess.run([program, "-p"], capture_output=True, check=False).stdout if program else b""
    )
    found: dict[str, list[Path]] = {}
    for name, path in re.findall(r"^\t(\S+) .* => (.+)$", os.fsdecode(listing), re.MULTILINE):
        found.setdefault(name, []).append(Path(path))
    return found
