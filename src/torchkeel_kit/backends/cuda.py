"""NVIDIA's GPUs."""

import shlex
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from ..toolchains.compilers import Compilers, gcc
from .protocol import Backend, Image

_GPUS = ("75", "80", "86", "87", "89", "90", "90a", "100", "100a", "103", "120", "120a", "121")


def _capability(target: str) -> int:
    return int(target.partition("_")[2].rstrip("a"))


def _meets(target: str, needs: str) -> bool:
    """sm_80 means that generation or later, and sm_90a that alone. <keel/gpu_targets.h> agrees."""
    return target == needs if needs.endswith("a") else _capability(target) >= _capability(needs)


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
        return replace(host, variables={**host.variables, **device})

    def flags(
        self, needs: str, targets: Sequence[str], architecture: str
    ) -> tuple[str, ...] | None:
        chosen = (target for target in targets if not needs or _meets(target, needs))
        return tuple(f"-gencode=arch=compute_{t.split('_')[1]},code={t}" for t in chosen) or None

    def torch_libraries(self, shims: Mapping[str, Collection[str]]) -> dict[str, Collection[str]]:
        return {"libtorch_cuda.so": shims["libtorch_cuda.so"]}
