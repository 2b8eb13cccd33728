"""Whose library a SONAME is. The patterns allow for the hash that wheel repair adds to a name."""

import re


def _family(*stems: str) -> re.Pattern[str]:
    return re.compile(rf"lib(?:{'|'.join(stems)})(?:[-.][\w.-]*?)?\.so(?:\.[\w.]+)?$")


TORCH = _family(
    "torch",
    "torch_(?:cpu|cuda|cuda_linalg|hip|xpu|python|global_deps|nvshmem)",
    "c10(?:_cuda|_hip|_xpu)?",
    "shm",
    "caffe2_nvrtc",
)
RENAMED = re.compile(r"[-.][0-9a-f]{6,}\.so")
# Parts of a CUDA toolkit, and the NVIDIA libraries that are installed with one.
CUDA_TOOLKIT = _family(
    "cu(?:dart|blas|blasLt|fft|fftw|rand|solver|solverMg|sparse|sparseLt|pti|tensor|dss)",
    r"cu(?:dnn|file)\w*",
    "nv(?:rtc|rtc-builtins|JitLink|fatbin|jpeg|ToolsExt|vm|blas|tx3interop)",
    r"nv(?:shmem|perf)\w*",
    "npp[a-z]*",
    "nccl",
)
# What only a ROCm or XPU build of torch brings.
OTHER_BUILD = _family(
    "(?:torch|c10)_(?:hip|xpu)",
    r"(?:hip|roc)(?:blas|blaslt|fft|rand|rtc|solver|sparse|sparselt|tracer64|tx64)",
    "amdhip64|amd_comgr|hsa-runtime64|rccl|MIOpen",
    "sycl|ur_loader",
)
# Unlike CUDA's, these own their streams and queues, so a process must have only torch's copy.
QUEUE_RUNTIME = _family("amdhip64", "sycl")
DRIVER = _family("cuda", r"nvidia-[\w-]+", "nvcuvid", r"ze_intel_\w+")
OPENMP = _family("gomp", "omp", "iomp5")
BLAS = _family(
    r"(?:scipy_)?openblas\w*", r"mkl_\w+", "c?blas", "lapacke?", "blis", "flexiblas", r"armpl\w*"
)
PYTHON = _family(r"python3[\w.]*")

# The libraries of each device's build of torch, and of that device's runtime.
DEVICES = {
    "cuda": _family("torch_cuda", "c10_cuda", "cudart", "cuda"),
    "rocm": _family("torch_hip", "c10_hip", "amdhip64"),
    "xpu": _family("torch_xpu", "c10_xpu", "sycl"),
}

# glibc and the compiler's runtime. Every symbol of theirs has a version.
TOOLCHAIN = re.compile(
    r"(?:lib(?:c|m|stdc\+\+)\.so\.6|lib(?:mvec|rt|util|nsl|anl|atomic|gcc_s)\.so\.1"
    r"|lib(?:dl|resolv)\.so\.2|libpthread\.so\.0|(?:ld-linux[\w-]*|ld64)\.so\.\d+)$"
)
# The rest of what manylinux promises that a host has.
MANYLINUX = re.compile(
    r"lib(?:(?:z|expat|Xrender|GL)\.so\.1|(?:X11|Xext|ICE|SM)\.so\.6"
    r"|g(?:lib|object|thread)-2\.0\.so\.0)$"
)


def is_system(soname: str) -> bool:
    return bool(TOOLCHAIN.match(soname) or MANYLINUX.match(soname))


def is_vendors(soname: str) -> bool:
    """Whether it is torch's to bring, in some build of torch."""
    return any(pattern.match(soname) for pattern in (TORCH, CUDA_TOOLKIT, OTHER_BUILD))
