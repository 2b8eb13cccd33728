"""Runs the installed ROCm or XPU backend under a torch that was built for neither.

After `attach`, torchkeel's ops on CPU tensors go to that backend, for the rest of the process.
tests/csrc/shims has the libraries that make it so.
"""

import contextlib
import ctypes
import os
import shlex
import subprocess
from pathlib import Path
from unittest import mock

import torch

from torchkeel._core import native
from torchkeel._ops.linalg import arguments
from torchkeel_kit import cache
from torchkeel_kit.build import toolchain

SOURCES = Path(__file__).parents[1] / "csrc" / "shims"

# torch's library, its dispatch key, its number for the device, and its `torch.version`.
TORCH = {
    "rocm": ("libtorch_hip.so", b"CUDA", 1, {"hip": "7.1.0"}),
    "xpu": ("libtorch_xpu.so", b"XPU", 12, {"xpu": "20250302"}),
}

_ATTACHED = {}


class Settings(ctypes.Structure):
    _fields_ = (
        ("dispatch_key", ctypes.c_char_p),
        ("device_type", ctypes.c_int32),
        ("device_index", ctypes.c_int32),
        ("stream", ctypes.c_void_p),
        ("wait", ctypes.c_void_p),
    )


def _library(source, soname, *flags):
    compiler = toolchain.environment("cpu")["CXX"]
    command = [*shlex.split(compiler), "-std=c++17", "-shared", "-fPIC", f"-Wl,-soname,{soname}"]

    def build(folder):
        subprocess.run(
            [*command, SOURCES / source, *flags, "-ldl", "-o", folder / soname], check=True
        )

    key = cache.key((SOURCES / source).read_text(), *command, *flags)
    folder = cache.ensure(cache.root() / "stand-ins" / key, build)
    return ctypes.CDLL(str(folder / soname), os.RTLD_GLOBAL)


def sycl_variables():
    """The environment that a process must start with to attach "xpu"."""
    prefix = toolchain.compilers("xpu")
    return {
        # With an older libstdc++, which torch may load first, the CPU device is silently left out.
        "LD_PRELOAD": str(prefix / "lib" / "libstdc++.so.6"),
        "OCL_ICD_VENDORS": str(prefix / "etc" / "OpenCL" / "vendors"),
        "ONEAPI_DEVICE_SELECTOR": "opencl:cpu",
        # In place of the options in the wheel, since only a GPU's compiler knows the one for 4 GB.
        "SYCL_PROGRAM_COMPILE_OPTIONS": "-cl-fp32-correctly-rounded-divide-sqrt",
    }


def _sycl_device():
    prefix = toolchain.compilers("xpu")
    flags = "-w", f"-I{prefix / 'include'}", f"-L{prefix / 'lib'}", f"-Wl,-rpath,{prefix / 'lib'}"
    device = _library("sycl_device.cpp", "libsycl_device.so", *flags, "-lsycl", "-pthread")
    device.stand_in_queue.restype = ctypes.c_void_p
    device.stand_in_release.restype = ctypes.c_bool
    return device


class StandIn:
    def __init__(self, backend, stream):
        soname, key, device_type, _ = TORCH[backend]
        self.shims = _library("shims.cpp", soname)
        self.shims.stand_in_settings.restype = ctypes.POINTER(Settings)
        self.settings = self.shims.stand_in_settings().contents
        self.settings.dispatch_key, self.settings.device_type = key, device_type
        self.settings.stream = stream
        if backend == "xpu":
            self.device = _sycl_device()
            self.settings.stream = self.device.stand_in_queue()
            self.settings.wait = ctypes.cast(self.device.stand_in_wait, ctypes.c_void_p)

    @contextlib.contextmanager
    def posing_as(self, gpu):
        """The SYCL device describes itself as one of the GPUs that sycl_device.cpp knows."""
        self.device.stand_in_pose(gpu.encode())
        # A backend asks about each device only once.
        self.settings.device_index = 1 + ["Arc A770", "Arc B580", "Max 1550"].index(gpu)
        try:
            yield
        finally:
            self.device.stand_in_pose(b"")
            self.settings.device_index = 0

    @contextlib.contextmanager
    def held_back(self):
        """The SYCL queue starts no work until the block ends. Fails if an op waits for it."""
        self.device.stand_in_hold()
        self.shims.stand_in_defer(True)
        try:
            yield
        finally:
            was_held = self.device.stand_in_release()
            self.shims.stand_in_defer(False)
        assert was_held, "the host waited for the queue"


def attach(backend, *, stream=None, preload=()):
    """`stream` is what ROCm's bindings are given. `preload` lists libraries to load first."""
    if backend in _ATTACHED:
        return _ATTACHED[backend]
    for path in preload:
        ctypes.CDLL(str(path), os.RTLD_GLOBAL)
    stand_in = _ATTACHED[backend] = StandIn(backend, stream)
    with mock.patch.multiple(torch.version, create=True, **TORCH[backend][3]):
        loaded = native.PACKAGE.load(["cpu", backend])[backend]
    assert loaded.reason is None, loaded.refusal()
    native.BACKENDS[backend] = loaded
    # Larger matrices on the CPU would go to torch.
    arguments.LARGEST_ON_CPU = float("inf")
    return stand_in
