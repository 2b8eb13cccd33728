"""Loads a package's native libraries: those that suit the torch that is running.

`keel_install_loader` installs this file as `_loader.py`. It depends on torch alone.

A backend's libraries lie in `lib/<backend>` of the package itself, or of a package called
`<package>_<backend>`. Beside each is a manifest, which is checked before the library is loaded.
"""

import importlib.util
import json
import re
import struct
import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

_MANIFEST_SCHEMA = 1
# The library brings a CUDA 12 runtime of its own, and needs only a driver at least that new.
_OLDEST_CUDA = 12


class UnsupportedError(RuntimeError):
    """This build or device lacks what was asked for. The message says what would have it."""


@dataclass(frozen=True)
class Backend:
    """A backend that is in use if `reason` is None. `install` is a command that would help."""

    name: str
    reason: str | None = None
    install: str | None = None
    manifests: tuple[dict[str, Any], ...] = ()

    def refusal(self) -> str:
        return f"{self.reason}." + (f" Run: {self.install}" if self.install else "")


class _Refused(Exception):
    def __init__(self, reason: str, install: str | None = None) -> None:
        self.reason, self.install = reason, install


@dataclass(frozen=True)
class Package:
    """A Python package with native libraries, as seen from its `__init__.py`."""

    name: str
    version: str
    folder: Path

    def load(self, backends: Iterable[str]) -> dict[str, Backend]:
        """Loads each backend that can be used, in order, and keeps the reason for the others.

        The first backend defines the operators, so the rest are refused without it.

        Raises:
            ImportError: another copy of the package is loaded. Defining its operators again would
                abort the process.
        """
        first_copy = self._process_state().setdefault("package", self)
        if (first_copy.folder.resolve(), first_copy.version) != (
            self.folder.resolve(),
            self.version,
        ):
            raise ImportError(
                f"{self.name} {first_copy.version} is already loaded from {first_copy.folder}, so "
                f"the copy in {self.folder} can't be. Restart Python with one copy on its path."
            )
        loaded: dict[str, Backend] = {}
        for name in backends:
            first = next(iter(loaded.values()), None)
            if first is not None and first.reason is not None:
                loaded[name] = Backend(name, f"it needs the {first.name} backend")
            else:
                loaded[name] = self._load(name)
        return loaded

    def once(self, key: str, register: Callable[[], object]) -> None:
        """Calls `register` once in this process, however often the package is imported anew.

        Its result is kept alive, as a `torch.library.Library` must be.
        """
        state = self._process_state()
        if f"once:{key}" not in state:
            state[f"once:{key}"] = register()

    def _process_state(self) -> dict[str, Any]:
        # Kept on `sys`, which outlives a reload of the package and is shared by its copies.
        packages: dict[str, dict[str, Any]] = vars(sys).setdefault("_keel_packages", {})
        return packages.setdefault(self.name, {})

    def _load(self, backend: str) -> Backend:
        manifests: tuple[dict[str, Any], ...] = ()
        try:
            folder = self._find(backend)
            if folder is not None:
                manifests = tuple(
                    self._read(backend, path) for path in sorted(folder.glob("*.json"))
                )
            _check_runtime(backend)
            if folder is None or not manifests:
                raise _Refused(f"the {backend} backend is not installed", self._install(backend))
            for manifest in manifests:
                self._check(backend, manifest)
            for manifest in manifests:
                self._open(backend, folder / manifest["library"])
        except _Refused as refused:
            return Backend(backend, refused.reason, refused.install, manifests)
        return Backend(backend, manifests=manifests)

    def _find(self, backend: str) -> Path | None:
        folders = [self.folder]
        spec = importlib.util.find_spec(f"{self.name}_{backend}")
        if spec is not None:
            folders += map(Path, spec.submodule_search_locations or ())
        return next((f / "lib" / backend for f in folders if (f / "lib" / backend).is_dir()), None)

    def _install(self, backend: str, *, again: bool = False) -> str:
        separate = backend != "cpu" and not (self.folder / "lib" / backend).is_dir()
        name = (f"{self.name}-{backend}" if separate else self.name).replace("_", "-")
        if any(Path(sys.prefix, "conda-meta").glob(f"{self.name}-{self.version}-*.json")):
            return f"conda install {'--force-reinstall ' * again}{name}={self.version}"
        return f"pip install {'--force-reinstall --no-deps ' * again}{name}=={self.version}"

    def _read(self, backend: str, path: Path) -> dict[str, Any]:
        try:
            manifest = dict(json.loads(path.read_bytes()))
            if manifest["schema"] != _MANIFEST_SCHEMA:
                raise ValueError(f"its format is version {manifest['schema']}")
            if not all(
                isinstance(manifest[key], str) for key in ("library", "version", "torch_min")
            ):
                raise ValueError("a field is not a string")
        except (OSError, ValueError, TypeError, KeyError) as error:
            reason = f"the manifest {path} can't be read ({type(error).__name__}: {error})"
            raise _Refused(reason, self._install(backend, again=True)) from error
        return manifest

    def _check(self, backend: str, manifest: dict[str, Any]) -> None:
        if manifest["version"] != self.version:
            raise _Refused(
                f"the {backend} backend is version {manifest['version']}, "
                f"but {self.name} is {self.version}",
                self._install(backend),
            )
        floor = manifest["torch_min"]
        if _release(torch.__version__) < _release(floor):
            raise _Refused(
                f"{self.name} needs torch {floor} or later, and this is torch {torch.__version__}",
                f"pip install 'torch>={floor}'",
            )

    def _open(self, backend: str, library: Path) -> None:
        try:
            _check_whole(library)
            torch.ops.load_library(str(library))  # type: ignore[no-untyped-call]
        except OSError as error:
            reason = f"{library} can't be loaded: {error.__cause__ or error}"
            raise _Refused(reason, self._install(backend, again=True)) from error


def _release(version: str) -> tuple[int, ...]:
    """The major and minor of a version such as "2.17.0a0+git1234"."""
    return tuple(map(int, re.findall(r"\d+", version)[:2]))


def _check_runtime(backend: str) -> None:
    if backend != "cuda":
        return
    if torch.version.cuda is None:
        kind = f"for ROCm {torch.version.hip}" if torch.version.hip else "without CUDA"
        raise _Refused(f"torch {torch.__version__} was built {kind}")
    if _release(torch.version.cuda)[0] < _OLDEST_CUDA:
        raise _Refused(
            f"torch {torch.__version__} was built for CUDA {torch.version.cuda}, "
            f"and the cuda backend needs {_OLDEST_CUDA} or later"
        )


def _check_whole(library: Path) -> None:
    """Loading a library that was cut short kills the process with SIGBUS, so look first."""
    with library.open("rb") as file:
        header = file.read(64)
    if len(header) < 64 or header[:4] != b"\x7fELF":
        raise OSError("it is not a shared library")
    table, entry_size, entries = struct.unpack_from("=Q10xHH", header, 40)
    if library.stat().st_size < table + entry_size * entries:
        raise OSError("it is cut short")


def translate(error: RuntimeError) -> RuntimeError:
    """`error` in the class that its opening words ask for; see <keel/error.h>."""
    if type(error) is RuntimeError:
        kind, _, message = str(error).partition(": ")
        if kind == "unsupported":
            return UnsupportedError(message)
        if kind == "out of memory":
            return torch.OutOfMemoryError(str(error))
    return error
