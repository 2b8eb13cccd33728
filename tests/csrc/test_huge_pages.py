"""A large result asks for huge pages."""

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


@pytest.mark.parametrize("heads_first", [False, True])
def test_attention_and_its_gradients(heads_first):
    q, k, v = (torch.ones(2048, 8, 8, 64, requires_grad=True) for _ in "qkv")
    out = (torchkeel.scaled_dot_product_attention if heads_first else torchkeel.attention)(q, k, v)
    for result in out, *torch.autograd.grad(out, (q, k, v), out):
        assert advised_bytes(result) >= result.nbytes - (4 << 20)
    assert torch.equal(out, v)


def test_a_large_gradient_of_a_bias():
    x, bias = torch.ones(1, 1024, 8, 8), torch.zeros(1, 8, 1024, 1024, requires_grad=True)
    (grad,) = torch.autograd.grad(torchkeel.attention(x, x, x, bias=bias), bias, x)
    assert advised_bytes(grad) >= grad.nbytes - (4 << 20)
