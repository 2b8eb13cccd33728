"""Loads a package's native libraries: those that suit the torch that is running.

`keel_install_loader` installs this file as `_loader.py`. It depends on torch alone.

A backend's libraries lie in `lib/<backend>` of the package itself, or of a package called
`<package>_<backend>`. Beside each is a manifest, which is checked before the library is loaded.
"""

import ctypes
import importlib.util
import json
import os
import re
import shlex
import struct
import sys
import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

import torch

_MANIFEST_SCHEMA = 1
# What a CUDA library was built with, if its manifest doesn't say.
_CUDA_12: dict[str, Any] = {"name": "CUDA", "major": 12, "library": None}
# For each GPU backend, the attribute of `torch.version` that its torch has, and that build's name.
_BUILDS = {"cuda": ("cuda", "CUDA"), "rocm": ("hip", "ROCm"), "xpu": ("xpu", "XPU")}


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

    @property
    def paths(self) -> dict[str, dict[str, str]]:
        """For each code path, its `status` ("hardware", "stand-in" or "compiled") and `on` what."""
        return {name: path for m in self.manifests for name, path in m.get("paths", {}).items()}

    @property
    def unproven(self) -> list[str]:
        """The paths that have never run on their hardware."""
        return [name for name, path in self.paths.items() if path["status"] != "hardware"]

    def warn_if_unproven(self, remedy: str) -> None:
        if listed := ", ".join(f"{n} ({describe_path(self.paths[n])})" for n in self.unproven):
            text = f"These paths of the {self.name} backend never ran on their hardware: {listed}."
            warnings.warn(f"{text} {remedy}", stacklevel=2)


def describe_path(path: dict[str, str]) -> str:
    ran = {"hardware": "ran on its hardware", "stand-in": "ran on a stand-in"}.get(path["status"])
    return f"{ran}: {path['on']}" if ran else "only compiled"


def backend_for(device_type: str) -> str:
    """The backend that serves a type of device. A ROCm torch calls its GPUs "cuda"."""
    return "rocm" if device_type == "cuda" and torch.version.hip else device_type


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
            _check_build(backend)
            for manifest in manifests:
                _check_runtime(backend, manifest)
            if folder is None or not manifests:
                raise _Refused(f"the {backend} backend is not installed", self._install(backend))
            for manifest in manifests:
                self._check(backend, manifest)
            for manifest in manifests:
                self._open(backend, folder / manifest["library"], manifest.get("namespaces", []))
        except _Refused as refused:
            return Backend(backend, refused.reason, refused.install, manifests)
        return Backend(backend, manifests=manifests)

    def _find(self, backend: str) -> Path | None:
        # An editable install has a second folder, for what was built.
        folders = [self.folder, *map(Path, getattr(sys.modules.get(self.name), "__path__", ()))]
        spec = importlib.util.find_spec(f"{self.name}_{backend}")
        if spec is not None:
            folders += map(Path, spec.submodule_search_locations or ())
        return next((f / "lib" / backend for f in folders if (f / "lib" / backend).is_dir()), None)

    def _install(self, backend: str, *, again: bool = False) -> str:
        """Never a bare name, which on a public index may be a stranger's."""
        separate = backend != "cpu" and not (self.folder / "lib" / backend).is_dir()
        module = f"{self.name}_{backend}" if separate else self.name
        name, force = module.replace("_", "-"), "--force-reinstall " * again
        if getattr(sys, "frozen", False):
            return f"pyinstaller --collect-all {module} <the application's script>"
        stem = f"{self.name.replace('_', '[-_]')}-{self.version}"
        if record := next(Path(sys.prefix, "conda-meta").glob(f"{stem}-*.json"), None):
            return f"conda install {force}'{_channel(record)}::{name}={self.version}'"
        wheels = _wheel_folder(self.folder.with_name(f"{self.name}-{self.version}.dist-info"))
        source = shlex.quote(wheels) if wheels else "<the folder or page that has its wheel>"
        return f"pip install {force}--no-deps --no-index -f {source} {name}=={self.version}"

    def _read(self, backend: str, path: Path) -> dict[str, Any]:
        try:
            manifest = dict(json.loads(path.read_bytes()))
            if manifest["schema"] != _MANIFEST_SCHEMA:
                raise ValueError(f"its format is version {manifest['schema']}")
            if not all(
                isinstance(manifest[key], str) for key in ("library", "version", "torch_min")
            ):
                raise ValueError("a field is not a string")
            if runtime := manifest.get("runtime"):
                kinds: dict[str, Any] = {"name": str, "major": int, "library": str | None}
                if not all(isinstance(runtime[key], kind) for key, kind in kinds.items()):
                    raise ValueError("its runtime is not a name, a major and a library")
            names = manifest.get("namespaces", [])
            if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
                raise ValueError("its namespaces are not a list of strings")
            for entry in manifest.get("paths", {}).values():
                describe_path(entry)
        except (OSError, ValueError, TypeError, KeyError, AttributeError) as error:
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

    def _open(self, backend: str, library: Path, namespaces: list[str]) -> None:
        try:
            _check_whole(library)
            if not _is_loaded(str(library)):
                for namespace in namespaces:
                    _check_free(library, namespace)
            torch.ops.load_library(str(library))  # type: ignore[no-untyped-call]
        except OSError as error:
            reason = f"{library} can't be loaded: {error.__cause__ or error}"
            raise _Refused(reason, self._install(backend, again=True)) from error


def _recorded_url(record: Path) -> str:
    try:
        return str(json.loads(record.read_bytes())["url"] or "")
    except (OSError, ValueError, TypeError, KeyError):
        return ""


def _channel(record: Path) -> str:
    """Where a conda package came from, without the password or token that may be in the address."""
    address = re.sub(r"(?<=//)[^/]*@|/t/[^/]+", "", _recorded_url(record))
    return address.rsplit("/", 2)[0] or "<its channel>"


def _wheel_folder(dist_info: Path) -> str | None:
    """The folder of the wheel file that a package was installed from, if it was."""
    address = urlsplit(_recorded_url(dist_info / "direct_url.json"))
    is_file = address.scheme == "file" and address.path.endswith(".whl")
    return str(Path(unquote(address.path)).parent) if is_file else None


def _release(version: str) -> tuple[int, ...]:
    """The major and minor of a version such as "2.17.0a0+git1234"."""
    return tuple(map(int, re.findall(r"\d+", version)[:2]))


def _built_for(backend: str) -> str | None:
    """The version of the backend's runtime that torch was built with."""
    version = getattr(torch.version, _BUILDS[backend][0], None)
    # oneAPI 2025.3.1 is written "20250301".
    return re.sub(r"^(\d{4})0?(\d+)\d\d$", r"\1.\2", str(version)) if version else None


def _check_build(backend: str) -> None:
    if backend in _BUILDS and not _built_for(backend):
        others = (f"for {_BUILDS[b][1]} {_built_for(b)}" for b in _BUILDS if _built_for(b))
        kind = next(others, f"without {_BUILDS[backend][1]}")
        raise _Refused(f"torch {torch.__version__} was built {kind}")


def _check_runtime(backend: str, manifest: dict[str, Any]) -> None:
    runtime = manifest.get("runtime") or (_CUDA_12 if backend == "cuda" else None)
    if runtime is None or backend not in _BUILDS:
        return
    name, major, library = runtime["name"], runtime["major"], runtime["library"]
    version = str(_built_for(backend))
    found = f"torch {torch.__version__} was built for {name} {version}"
    if library is None:
        # The library has its own runtime, and needs only a driver at least that new.
        if _release(version) < (major,):
            raise _Refused(f"{found}, and the {backend} backend needs {major} or later")
    # It would load a second runtime, to which torch's streams mean nothing. A vendor may keep the
    # library from one major to the next, and then torch has loaded it.
    elif _release(version)[:1] != (major,) and not _is_loaded(library):
        raise _Refused(
            f"{found}, and the {backend} backend for {name} {major} ({library}). Install a torch "
            f"for {name} {major}, or build the backend with {name} {version}"
        )


def _is_loaded(soname: str) -> bool:
    try:
        ctypes.CDLL(soname, os.RTLD_NOLOAD)
    except OSError:
        return False
    return True


def _check_whole(library: Path) -> None:
    """Loading a library that was cut short kills the process with SIGBUS, so look first."""
    with library.open("rb") as file:
        header = file.read(64)
    if len(header) < 64 or header[:4] != b"\x7fELF":
        raise OSError("it is not a shared library")
    table, entry_size, entries = struct.unpack_from("=Q10xHH", header, 40)
    if library.stat().st_size < table + entry_size * entries:
        raise OSError("it is cut short")


def _check_free(library: Path, namespace: str) -> None:
    """A library that defines a namespace for the second time crashes the process as it loads."""
    try:
        # torch gives the name up again as soon as this object is dropped.
        torch.library.Library(namespace, "DEF")  # type: ignore[no-untyped-call]
    except (RuntimeError, ValueError) as error:
        raise _Refused(
            f"{library} defines the operator namespace {namespace!r}, which torch or another "
            "extension already has. Give STABLE_TORCH_LIBRARY a name of its own, and build again"
        ) from error


def pyinstaller_hooks() -> list[str]:
    """The package's entry point `hook-dirs`, in the group `pyinstaller40`."""
    return [str(Path(__file__).with_name("_pyinstaller"))]


def translate(error: RuntimeError) -> RuntimeError:
    """`error` in the class that its opening words ask for; see <keel/error.h>."""
    if type(error) is RuntimeError:
        kind, _, message = str(error).partition(": ")
        if kind == "unsupported":
            return UnsupportedError(message)
        if kind == "out of memory":
            return torch.OutOfMemoryError(str(error))
    return error
