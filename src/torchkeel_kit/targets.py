"""What code can be compiled for: GPU targets, and instruction sets of the CPU."""

from collections.abc import Sequence

from .errors import InputError
from .toml_file import suggest

_NVIDIA = ("75", "80", "86", "87", "89", "90", "90a", "100", "100a", "103", "120", "120a", "121")

# sm_N is machine code. compute_N is PTX, which the driver compiles for GPUs newer than the build.
KNOWN = {"cuda": tuple(f"{kind}_{arch}" for kind in ("sm", "compute") for arch in _NVIDIA)}

# Machine code also runs on later minors of its major, so these cover every GPU from Turing on.
DEFAULT = {"cuda": ("sm_75", "sm_80", "sm_90a", "sm_100", "sm_120", "compute_80")}

_AVX2 = ("-mavx2", "-mfma", "-mf16c")
_AVX512 = (*_AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl")
_INSTRUCTION_SETS = {
    "avx2": ("x86_64", _AVX2),
    "avx512": ("x86_64", _AVX512),
    "amx": ("x86_64", (*_AVX512, "-mavx512bf16", "-mamx-tile", "-mamx-bf16")),
}


def _capability(target: str) -> int:
    return int(target.partition("_")[2].rstrip("a"))


def compile_flags(
    backend: str, needs: str, gpu_targets: Sequence[str], machine: str
) -> tuple[str, ...] | None:
    """The flags for code that needs `needs`, or None if nothing being built can run it.

    On a GPU, "sm_80" means that capability or later, and "sm_90a" means that target alone.
    """
    known = [*_INSTRUCTION_SETS] if backend == "cpu" else KNOWN[backend]
    if needs and needs not in known:
        raise InputError(f"a {backend} kernel can't need {needs!r}. {suggest(needs, known)}")
    if backend == "cpu":
        architecture, flags = _INSTRUCTION_SETS.get(needs, (machine, ()))
        return flags if architecture == machine else None
    if needs.endswith("a"):
        gpu_targets = [target for target in gpu_targets if target == needs]
    elif needs:
        gpu_targets = [t for t in gpu_targets if _capability(t) >= _capability(needs)]
    return tuple(f"-gencode=arch=compute_{t.split('_')[1]},code={t}" for t in gpu_targets) or None
