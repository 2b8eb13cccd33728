"""A large result of a grouped product asks for huge pages."""

import re
from pathlib import Path

import pytest
import torch

import torchkeel

pytestmark = pytest.mark.skipif(
    not Path("/sys/kernel/mm/transparent_hugepage").exists(), reason="this system has no huge pages"
)


def advised_bytes(tensor):
    start, end = tensor.data_ptr(), tensor.data_ptr() + tensor.nbytes
    maps = re.findall(
        r"^(\w+)-(\w+) .*?^VmFlags:(.*?)$", Path("/proc/self/smaps").read_text(), re.M | re.S
    )
    return sum(
        max(0, min(end, int(last, 16)) - max(start, int(first, 16)))
        for first, last, flags in maps
        if "hg" in flags.split()
    )


def test_a_large_gradient_of_the_weights():
    x, w = torch.ones(32, 512), torch.ones(32, 512, 512, requires_grad=True)
    out = torchkeel.grouped_mm(x, w, offs=torch.arange(1, 33))
    (grad,) = torch.autograd.grad(out, w, torch.ones_like(out))
    assert advised_bytes(grad) >= grad.nbytes - (4 << 20)
    assert torch.equal(grad, w)
