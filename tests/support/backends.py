"""Which backend a test's device stands for."""

import os
import platform

import torch

# "rocm" or "xpu": that backend takes the CPU's tensors; see stand_in.py.
STAND_IN = os.environ.get("KEEL_STAND_IN")

PATHS = {
    "cpu": {
        "x86_64": ["portable", "avx2", "avx512", "avx512_bf16", "amx"],
        "aarch64": ["portable", "neon", "neon_bf16"],
    }[platform.machine()],
    "cuda": ["portable", "sm75", "sm80", "sm90"],
    "rocm": ["portable", "ck"],
    "xpu": ["portable", "agnostic", "xe"],
}


def backend_of(device):
    return STAND_IN or ("rocm" if device == "cuda" and torch.version.hip else device)


def is_gpu(device):
    return backend_of(device) != "cpu"


def path_variable(device):
    return f"TORCHKEEL_{backend_of(device).upper()}"
