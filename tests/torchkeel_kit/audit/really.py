"""Runs a fixture for real, so that a test compares the audit with what happens."""

import subprocess
import sys
import zipfile

from . import builders as make

_TORCH = """
import ctypes, types
__version__ = "{version}"
ctypes.CDLL(__path__[0] + "/lib/libtorch_cpu.so")
ops = types.SimpleNamespace(load_library=lambda path: ctypes.CDLL(str(path)))
cuda = types.SimpleNamespace(is_available=lambda: False)
"""
# The shims of the builders that each of these releases has.
SHIMS = {
    "2.10.0": (make.SHIM_2_9, make.SHIM_2_10),
    "2.16.0": (make.SHIM_2_9, make.SHIM_2_10, make.SHIM_2_13),
}


def torch_files(version, shims=None):
    """A stand-in for torch."""
    library = make.library(defines=shims or SHIMS[version], soname="libtorch_cpu.so")
    return {
        "torch/__init__.py": _TORCH.format(version=version),
        "torch/lib/libtorch_cpu.so": library,
    }


def install(site, *wheels):
    for wheel in wheels:
        with zipfile.ZipFile(wheel) as archive:
            archive.extractall(site)
    return site


def run(site, code):
    """Runs `code` with `site` as its only site-packages."""
    command = [sys.executable, "-S", "-B", "-c", code]
    return subprocess.run(command, cwd=site, capture_output=True, text=True, check=False)


def imports(folder, version, *wheels, module="ext"):
    """Whether the import works beside the stand-in for that torch."""
    torch = make.wheel(folder / version, torch_files(version), (), name="torch", version=version)
    site = install(folder / version / "site", torch, *wheels)
    return run(site, f"import torch, {module}").returncode == 0
