"""NVIDIA's GPUs."""

import os
import platform
import shlex
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from .. import resources, vendor
from ..toolchains.compilers import Compilers, gcc
from .protocol import Backend, Image

_GPUS = ("75", "80", "86", "87", "89", "90", "90a", "100", "100a", "103", "120", "120a", "121")


def _capability(target: str) -> int:
    return int(target.partition("_")[2].rstrip("a"))


def _meets(target: str, needs: str) -> bool:
    """sm_80 means that generation or later, and sm_90a that alone. <keel/gpu_targets.h> agrees."""
    return target == needs if needs.endswith("a") else _capability(target) >= _capability(needs)


def toolkit(prefix: Path) -> Path:
    """The folder with `include` and `lib`, in an environment of NVIDIA's packages."""
    return prefix / "targets" / {"aarch64": "sbsa-linux"}.get(platform.machine(), "x86_64-linux")


def runtime_folder(prefix: Path, architecture: str) -> Path:
    """Where libcudart_static.a is for that CPU."""
    if architecture == platform.machine():
        return toolkit(prefix) / "lib"
    return vendor.resolve(vendor.pin("cuda-runtime"), resources.ROOT).include / "lib"


class Cuda(Backend):
    name = "cuda"
    image = Image.NEEDS_THE_TOOLCHAIN
    # sm_N is machine code. compute_N is PTX, which the driver compiles for newer GPUs.
    targets = tuple(f"{kind}_{gpu}" for kind in ("sm", "compute") for gpu in _GPUS)
    # Machine code also runs on later minors of its major, so these cover every GPU from Turing on.
    default_targets = ("sm_75", "sm_80", "sm_90a", "sm_100", "sm_120", "compute_80")
    needs = targets
    unit_suffix = "cu"
    static_runtimes = ("cuda-runtime",)
    left_to_torch = ("libcuda.so*",)

    def compilers(self, architecture: str) -> Compilers:
        host = gcc(self.name, architecture)
        device = {
            "CUDACXX": str(host.prefix / "bin" / "nvcc"),
            "CUDAHOSTCXX": shlex.split(host.variables["CXX"])[0],
        }
        if architecture != platform.machine():
            # Its headers suit every CPU.
            flags = [f"--target-directory={toolkit(host.prefix).name}"]
            flags += [f"-L{runtime_folder(host.prefix, architecture)}"]
            device["NVCC_APPEND_FLAGS"] = " ".join([*flags, os.getenv("NVCC_APPEND_FLAGS", "")])
        return replace(host, variables={**host.variables, **device})

    def flags(
        self, needs: str, targets: Sequence[str], architecture: str
    ) -> tuple[str, ...] | None:
        chosen = (target for target in targets if not needs or _meets(target, needs))
        return tuple(f"-gencode=arch=compute_{t.split('_')[1]},code={t}" for t in chosen) or None

    def torch_libraries(self, shims: Mapping[str, Collection[str]]) -> dict[str, Collection[str]]:
        return {"libtorch_cuda.so": shims["libtorch_cuda.so"]}
