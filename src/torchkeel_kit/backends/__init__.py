"""The kinds of device that the kit builds for. No other module tests a backend's name.

A new one is a module here that implements `Backend`, an entry in `ALL`, a toolchain in
third_party/pins.toml, and the functions that cmake/KeelBackends.cmake lists.
"""

from .cpu import Cpu
from .cuda import Cuda
from .protocol import Backend, Image, Runtime
from .rocm import Rocm
from .xpu import Xpu

__all__ = ["ALL", "DEFAULT", "GPUS", "Backend", "Image", "Runtime"]

DEFAULT: Backend = Cpu()
ALL: dict[str, Backend] = {backend.name: backend for backend in (DEFAULT, Cuda(), Rocm(), Xpu())}
GPUS = {name: backend for name, backend in ALL.items() if backend.targets}
