"""What only the stand-in can show of the XPU backend. test_xpu_kernels.py runs these first."""

from pathlib import Path

import pytest
import torch

import stand_in
import torchkeel
from attention_cases import Call
from grouped_cases import FORMS, MM
from linalg_cases import check_all, positive
from torchkeel import linalg
from torchkeel.flash_attn import flash_attn_func, flash_attn_with_kvcache

XPU = stand_in.attach("xpu")


def path():
    return torch.ops.torchkeel._path(torch.empty(0))


def lazy_libraries():
    lines = Path("/proc/self/maps").read_text().splitlines()
    return {line.rpartition("_")[2] for line in lines if "/xpu/lazy/" in line}


def aligned(form, dtype=torch.bfloat16):
    return form.inputs([40, 0, 24], "cpu", dtype, b=2, k=64, n=96)


def test_each_lazy_library_is_loaded_by_the_first_call_that_needs_it(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("TORCHKEEL_XPU", "portable")
        MM.check(*aligned(MM))
    with XPU.posing_as("Arc A770"):
        MM.check(*aligned(MM))
    x, w, offs = aligned(MM)
    MM.check(x[:, 8:40], w[:, :32], offs)  # block loads can't start there
    assert lazy_libraries() == set()
    MM.check(x, w, offs)
    assert lazy_libraries() == {"xe.so"}
    check_all(positive(n=3, dtype=torch.float32))
    assert lazy_libraries() == {"xe.so", "linalg.so"}


@pytest.mark.parametrize(
    ("name", "best"), [("Arc A770", "portable"), ("Arc B580", "xe"), ("Max 1550", "xe")]
)
def test_the_xe_kernels_are_chosen_only_on_their_gpus(name, best, monkeypatch):
    assert path() == "agnostic"
    with XPU.posing_as(name):
        assert path() == best
        monkeypatch.setenv("TORCHKEEL_XPU", "xe")
        assert path() == best
        monkeypatch.setenv("TORCHKEEL_XPU", "portable")
        assert path() == "portable"


@pytest.mark.parametrize("form", FORMS, ids=str)
def test_a_driver_that_rejects_the_xe_kernels_is_reported(form):
    # The CPU device does, which also shows that each form reaches them.
    with XPU.posing_as("Arc B580"):
        with pytest.raises(RuntimeError, match="SYCL failed while launching a kernel"):
            form(*aligned(form))
        form.check(*aligned(form, torch.float32))


def test_float64_is_refused_by_name_where_the_gpu_lacks_it():
    def calls(dtype):
        q, cache = torch.ones(1, 1, 1, 8, dtype=dtype), torch.zeros(1, 4, 1, 8, dtype=dtype)
        return cache, [
            lambda: MM(*aligned(MM, dtype)),
            lambda: flash_attn_func(q, q, q),
            lambda: flash_attn_with_kvcache(q, cache, cache, q, q, cache_seqlens=0),
            lambda: linalg.cholesky(torch.eye(3, dtype=dtype)),
        ]

    with XPU.posing_as("Arc A770"):
        cache, refused = calls(torch.float64)
        for call in refused:
            with pytest.raises(torchkeel.UnsupportedError, match=r"no float64 .* \.float\(\)"):
                call()
        assert not cache.any()
        assert all(call().isfinite().all() for call in calls(torch.float32)[1])


def test_work_goes_to_torchs_queue_and_the_host_does_not_wait():
    ops, scoring = torch.ops.torchkeel, (None, 0.0, -1, -1)
    layout = None, None, None, None, None, 0.0, *scoring
    lengths = torch.tensor([70, 3])

    def step(x, w, offs, q, k, v, a, b):
        out, lse, softmax = ops.attention_training(q, k, v, *layout)
        cache = q, k, v, lengths, None, None, None, None, *scoring, 2
        return [
            ops.grouped_mm(x, w, offs),
            ops.grouped_mm(x[:, 1:], w[:, 1:], offs),
            *ops.attention_backward(out, None, out, lse, softmax, q, k, v, *layout),
            *ops.attention_append(*cache, q, q, None, None, False),
            *ops.linalg_cholesky(a, 0),
            *ops.linalg_solve(a, b, 0),
        ]

    inputs = [
        *aligned(MM),
        *Call([3, 3], [90, 90], 2, 2).inputs("cpu", torch.float32),
        positive(2, n=70, dtype=torch.float32),
        torch.randn(2, 70, 3),
    ]
    expected = step(*(tensor.clone() for tensor in inputs))
    late = [torch.zeros_like(tensor) for tensor in inputs]
    with XPU.held_back():
        found = step(*late)
        for tensor, values in zip(late, inputs, strict=True):
            tensor.copy_(values)
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def test_errors_name_the_device():
    wide = torch.ones(1, 1, 1).expand(1, 1, 2**25)
    with XPU.posing_as("Arc B580"), pytest.raises(torch.OutOfMemoryError, match="on xpu:2"):
        torchkeel.grouped_outer(wide, wide, offs=torch.ones(4).int())
