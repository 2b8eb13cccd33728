"""Intel's GPUs."""

import shutil
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

from .. import releases
from ..toolchains.compilers import Clang, Compilers
from .protocol import Backend, Image

_CLANG = Clang("xpu", "icpx", "CMPLR_ROOT", "bin/icpx")


class Xpu(Backend):
    name = "xpu"
    image = Image.UNUSABLE
    # spir64 is SPIR-V, which the driver compiles for any GPU. The others are machine code.
    targets = ("spir64", "intel_gpu_pvc", "intel_gpu_bmg_g21", "intel_gpu_lnl_m")
    default_targets = ("spir64",)
    # Such a kernel is built for every target, and its caller checks the GPU.
    needs = ("xe",)
    # SYCL's device code is linked for one list of targets, which the whole library has.
    flags_for_each_unit = False
    left_to_torch = ("libsycl.so*",)

    def compilers(self, architecture: str) -> Compilers:
        icpx = shutil.which("icpx")
        return _CLANG.compilers(architecture, Path(icpx).parents[1] if icpx else None)

    def flags(
        self, needs: str, targets: Sequence[str], architecture: str
    ) -> tuple[str, ...] | None:
        return (f"-fsycl-targets={','.join(targets)}",) if targets else None

    def torch_libraries(self, shims: Mapping[str, Collection[str]]) -> dict[str, Collection[str]]:
        return {"libtorch_xpu.so": releases.XPU_SHIMS}
