"""CPUs, whose kernels can need an instruction set."""

from collections.abc import Collection, Mapping, Sequence

from ..toolchains.compilers import Compilers, gcc
from .protocol import Backend, Image

_AVX2 = ("-mavx2", "-mfma", "-mf16c")
_AVX512 = (*_AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl")
# gcc's first scheduler moves loads up until a register tile spills.
_NEON = ("-fno-schedule-insns",)
# Each one's architecture and flags.
_INSTRUCTION_SETS = {
    "avx2": ("x86_64", _AVX2),
    "avx512": ("x86_64", _AVX512),
    "avx512_bf16": ("x86_64", (*_AVX512, "-mavx512bf16")),
    "amx": ("x86_64", (*_AVX512, "-mavx512bf16", "-mamx-tile", "-mamx-bf16")),
    "neon": ("aarch64", _NEON),
    "neon_bf16": ("aarch64", (*_NEON, "-march=armv8.2-a+bf16")),
}


class Cpu(Backend):
    name = "cpu"
    image = Image.ENOUGH
    needs = _INSTRUCTION_SETS

    def compilers(self, architecture: str) -> Compilers:
        return gcc(self.name, architecture)

    def flags(
        self, needs: str, targets: Sequence[str], architecture: str
    ) -> tuple[str, ...] | None:
        own, flags = _INSTRUCTION_SETS[needs] if needs else (architecture, ())
        return flags if own == architecture else None

    def torch_libraries(self, shims: Mapping[str, Collection[str]]) -> dict[str, Collection[str]]:
        return {}
