"""AMD's GPUs."""

import re
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

from .. import vendor
from ..errors import InputError
from ..toolchains.compilers import Clang, Compilers
from .protocol import Backend, Image, Runtime

_CDNA = ("gfx908", "gfx90a", "gfx942", "gfx950")
_RDNA = (
    *("gfx1030", "gfx1100", "gfx1101", "gfx1102", "gfx1103"),
    *("gfx1150", "gfx1151", "gfx1200", "gfx1201"),
)
# What a kernel can need, and the targets that have it. <keel/gpu_targets.h> agrees.
_MEETING = {"cdna2": _CDNA[1:], "cdna3": _CDNA[2:], **{t: (t,) for t in (*_CDNA, *_RDNA)}}
_CLANG = Clang("rocm", "clang++", "ROCM_PATH", "llvm/bin/clang++")
# clang calls these to register device code and to launch it.
_REGISTRATION = (
    *("__hipRegisterFatBinary", "__hipUnregisterFatBinary", "__hipRegisterFunction"),
    *("__hipRegisterVar", "__hipRegisterManagedVar", "__hipRegisterSurface"),
    *("__hipRegisterTexture", "__hipPushCallConfiguration", "__hipPopCallConfiguration"),
)


class Rocm(Backend):
    name = "rocm"
    image = Image.UNUSABLE
    # Each runs on that processor alone.
    targets = (*_CDNA, *_RDNA)
    default_targets = (*_CDNA[1:], *_RDNA)
    needs = _MEETING
    unit_suffix = "cu"
    headers = ("hip",)
    left_to_torch = ("libamdhip64.so*",)

    def compilers(self, architecture: str) -> Compilers:
        return _CLANG.compilers(architecture, Path("/opt/rocm"))

    def flags(
        self, needs: str, targets: Sequence[str], architecture: str
    ) -> tuple[str, ...] | None:
        chosen = (target for target in targets if not needs or target in _MEETING[needs])
        return tuple(f"--offload-arch={target}" for target in chosen) or None

    def torch_libraries(self, shims: Mapping[str, Collection[str]]) -> dict[str, Collection[str]]:
        # A ROCm torch is the CUDA one, translated. The shims keep their names.
        return {"libtorch_hip.so": shims["libtorch_cuda.so"]}

    def runtime(self, project: Path, reported: Sequence[str]) -> Runtime:
        pin = vendor.pin("hip")
        headers = vendor.resolve(pin, project)
        version = _version(headers.include)
        # The user's own headers are built for their own runtime, and the pinned ones for torch's.
        major = int(version[0] if headers.origin == "folder" else pin.runtime)
        functions, variables = _functions(headers.include), {"hip_version": ".".join(version)}
        return Runtime("HIP", major, f"libamdhip64.so.{major}", functions, variables)


def _version(include: Path) -> list[str]:
    file = include / "hip" / "hip_version.h"
    parts = re.findall(r"#define HIP_VERSION_(?:MAJOR|MINOR|PATCH) (\d+)", file.read_text("utf-8"))
    if len(parts) != 3:
        raise InputError(f"{file} names no version of HIP. Reinstall those headers.")
    return parts


def _functions(include: Path) -> list[str]:
    """What a stand-in for libamdhip64 exports: the functions that its headers declare."""
    files = (include / "hip" / name for name in ("hip_runtime_api.h", "hip_ext.h"))
    text = "".join(file.read_text("utf-8") for file in files)
    declared = re.findall(r"\b(?:hipError_t|char ?\*|int)\s+(hip\w+)\s*\(", text)
    # A function whose structures have changed has a new name, behind a macro of the old one.
    renamed = re.findall(r"#define hip\w+ (hip\w+R\d{4})\b", text)
    return sorted({*declared, *renamed, *_REGISTRATION})
