"""Measures a torch release for the facts in `releases`, by installing and importing it."""

import json
import platform
import re
import tempfile
from dataclasses import asdict
from pathlib import Path
from typing import Any

import unearth
from packaging.utils import parse_wheel_filename
from packaging.version import Version

from .. import cache, conda, index_config
from ..artifacts import elf, sonames
from ..artifacts.window import Window
from ..errors import InputError, KeelError
from ..progress import step
from ..releases import ARCHITECTURE, SCHEMA, Provided, exports, folder_of, minors, order, release
from ..releases.symbols import is_shim
from . import isolation, process, pypi

# torch's wheels are manylinux_2_28. These libraries are in its process on every such host.
_GLIBC = "2.28"
_HOST_PACKAGES = (f"sysroot_linux-64={_GLIBC}", "libstdcxx-ng=7.5.0", "libgcc-ng=7.5.0")
_HOST_LIBRARY = re.compile(r"lib(c|m|dl|pthread|stdc\+\+|gcc_s)\.so\.\d")

# Given each library's path and one of its symbols, reports whether and how `import torch` loads it.
_OBSERVE = """
import ctypes, json, os, pathlib, sys, torch
exchange = pathlib.Path(sys.argv[1])
def scope(path, symbol):
    try:
        library = ctypes.CDLL(path, os.RTLD_NOLOAD)
    except OSError:
        return "no"
    def address(handle):
        return ctypes.cast(getattr(handle, symbol, None), ctypes.c_void_p).value
    shared = symbol and address(library) and address(library) == address(ctypes.CDLL(None))
    return "global" if shared else "local"
scopes = {path: scope(path, symbol) for path, symbol in json.loads(exchange.read_text()).items()}
mapped = [line.split(None, 5)[-1].strip() for line in open("/proc/self/maps")]
exchange.write_text(json.dumps({"scopes": scopes, "mapped": mapped, "cuda": torch.version.cuda}))
"""


def record(minor: str, python: str | None, emulated: str | None = None) -> None:
    """Writes the facts on `minor` into the kit's data, replacing any that it has."""
    if not re.fullmatch(r"\d+\.\d+", minor):
        raise InputError(f"{minor!r} is not a minor release. Write it as in 2.17.")
    if (platform.system(), platform.machine()) != ("Linux", ARCHITECTURE):
        raise InputError(f"the data is of {ARCHITECTURE} Linux. Record it on such a machine.")
    architecture = emulated or ARCHITECTURE
    patches = _patches(minor, architecture)
    *earlier, version = sorted(patches, key=order)
    python = python or (release(minor).python if minor in minors() else patches[version][0])
    cache.root().mkdir(parents=True, exist_ok=True)
    # In the cache, where uv can link files instead of copying them.
    with step(f"recording torch {version}"), tempfile.TemporaryDirectory(dir=cache.root()) as temp:
        prefix = Path(temp) / "env"
        pypi.create(prefix, python, emulated)
        pypi.install(prefix, [f"torch=={version}"])
        site = prefix / "lib" / f"python{python}" / "site-packages"
        libraries = _libraries(site)
        observed = _observe(prefix, libraries)
        # Builds for every architecture link against the shims of the one.
        shims = {} if emulated else _shims(libraries)
        for patch in () if emulated else earlier:
            target = Path(temp) / patch
            pypi.install(prefix, [f"torch=={patch}"], "--no-deps", "--no-cache", "--target", target)
            older = _shims(_libraries(target))
            shims = {name: shims[name] & older.get(name, set()) for name in shims}
        if not emulated:
            _record_host(Path(temp) / "host")
    provided = {}
    for path, library in libraries.items():
        # A vendor library's interface is C. The C++ that some leak would double the data.
        whole = sonames.TORCH.match(path.name)
        symbols = [name for name in library.exports if whole or not name.startswith("_Z")]
        exports.fresh_table(path.name, architecture).write_with(minor, symbols)
        provided[path.name] = Provided(
            path=str(path.relative_to(site)),
            loaded=observed["scopes"][str(path)],
            needed=[name for name in library.needed if not sonames.TOOLCHAIN.match(name)],
            versions=list(library.versions_defined),
        )
    facts = {
        "schema": SCHEMA,
        "version": version,
        "cuda": observed["cuda"],
        "python": python,
        "pythons": patches[version],
        "libraries": {name: asdict(provided[name]) for name in sorted(provided)},
        "shims": {name: sorted(symbols) for name, symbols in shims.items()},
    }
    (folder_of(architecture) / f"{minor}.json").write_text(json.dumps(facts, indent=0) + "\n")


def _record_host(prefix: Path) -> None:
    """Records what satisfies a symbol that the linker left without a version."""
    conda.create(prefix, _HOST_PACKAGES, dependencies=False)
    paths = [*prefix.glob("*/sysroot/lib64/*.so.*"), *prefix.glob("lib/*.so.*")]
    found = (_read(path) for path in paths if _HOST_LIBRARY.fullmatch(path.name))
    symbols = {symbol for library in found for symbol in library.exports}
    exports.fresh_table(exports.HOST).write_with(_GLIBC, symbols)


def _read(path: Path) -> elf.Elf:
    with path.open("rb") as stream:
        return elf.read(Window(stream))


def _patches(minor: str, architecture: str) -> dict[str, list[str]]:
    """Each patch release on the index, with the Pythons that it has wheels for, oldest first."""
    finder = unearth.PackageFinder(
        index_urls=filter(None, [index_config.index_url()]), ignore_compatibility=True
    )
    found: dict[str, set[str]] = {}
    for package in finder.find_matches(f"torch=={minor}.*"):
        version = Version(package.version or "0")
        if package.link.is_wheel and not (version.is_prerelease or version.local):
            for tag in parse_wheel_filename(package.link.filename)[3]:
                if re.fullmatch(rf"manylinux\w+{architecture}", tag.platform):
                    found.setdefault(str(version), set()).add(f"3.{tag.interpreter[3:]}")
    if not found:
        raise InputError(f"the index has no torch {minor}. Check the release and the network.")
    return {version: sorted(pythons, key=order) for version, pythons in found.items()}


def _libraries(site: Path) -> dict[Path, elf.Elf]:
    paths = [*site.glob("torch/lib/lib*.so*"), *site.glob("nvidia/*/lib/lib*.so*")]
    return {path: _read(path) for path in sorted(paths)}


def _shims(libraries: dict[Path, elf.Elf]) -> dict[str, set[str]]:
    return {
        path.name: set(filter(is_shim, library.exports))
        for path, library in libraries.items()
        if path.name in ("libtorch_cpu.so", "libtorch_cuda.so")
    }


def _observe(prefix: Path, libraries: dict[Path, elf.Elf]) -> Any:
    exchange = prefix.with_name("exchange.json")
    # A C function stands for its library: unlike C++ templates, it has one definition.
    samples = {
        str(path): min(
            (s for s in lib.exports if s[0].isalpha() and s not in lib.versions_defined), default=""
        )
        for path, lib in libraries.items()
    }
    exchange.write_text(json.dumps(samples))
    command = [str(prefix / "bin" / "python"), "-I", "-c", _OBSERVE, str(exchange)]
    process.set_up("import torch", command, isolation.variables(prefix))
    observed = json.loads(exchange.read_text())
    if leaked := isolation.from_host(observed["mapped"], prefix):
        raise KeelError(
            f"torch took {leaked[0]} from the host. Record it on a machine with no CUDA toolkit."
        )
    return observed
