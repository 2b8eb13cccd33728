"""A call that nothing records takes a shorter way, to the same result."""

from functools import partial

import pytest
import torch

import torchkeel
from torchkeel.flash_attn import flash_attn_func, flash_attn_varlen_func, flash_attn_with_kvcache

OPTIONS = [{}, {"causal": True, "softmax_scale": 0.3}, {"window_size": (3, 1), "softcap": 2.0}]


def through(operator, call):
    with torch.autograd.profiler.profile() as profile:
        found = call()
    ours = {event.name for event in profile.function_events if "torchkeel::" in event.name}
    assert ours == {f"torchkeel::{operator}"}
    return found


@pytest.mark.parametrize("is_packed", [False, True])
@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_the_short_way_gives_the_bits_of_the_usual_one(device, is_packed, options):
    q, k, v = torch.randn(3, 2, 20, 2, 16, device=device)
    starts = torch.tensor([0, 7, 20], device=device)
    call = (
        partial(flash_attn_varlen_func, q[0], k[0], v[0], starts, starts, 13, 13, **options)
        if is_packed
        else partial(flash_attn_func, q, k, v, **options)
    )
    assert torch.equal(through("_attention_plain", call), call(return_attn_probs=True)[0])


def test_packed_sequences_take_it_through_attention(device):
    q, k, v = torch.randn(3, 20, 2, 16, device=device)
    starts = torch.tensor([0, 7, 20], device=device)
    call = partial(torchkeel.attention, q, k, v, cu_seqlens_q=starts, cu_seqlens_k=starts)
    assert torch.equal(through("_attention_plain", call), call(return_lse=True)[0])


@pytest.mark.parametrize("layout", [None, "cache_batch_idx", "cache_leftpad", "block_table"])
@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_decoding_takes_it(device, layout, options):
    q, (k, v) = torch.randn(2, 3, 4, 16, device=device), torch.randn(2, 4, 16, 2, 16, device=device)
    indices = torch.tensor([[3, 1], [0, 2]], device=device)
    given = {layout: indices if layout == "block_table" else indices[0]} if layout else {}
    call = partial(flash_attn_with_kvcache, q, k, v, cache_seqlens=11, **given, **options)
    assert torch.equal(through("_attention_decode", call), call(return_softmax_lse=True)[0])


def test_cholesky_ex_takes_it(device):
    a = torch.eye(3, device=device) + torch.tensor([1.0, -5.0], device=device)[:, None, None]
    factor, info = through("_linalg_cholesky", partial(torchkeel.linalg.cholesky_ex, a))
    usual = torchkeel.linalg.cholesky_ex(a.clone().requires_grad_())
    assert usual.L.requires_grad
    assert torch.equal(factor[0], usual.L[0])
    assert info.tolist() == usual.info.tolist() == [0, 1]
