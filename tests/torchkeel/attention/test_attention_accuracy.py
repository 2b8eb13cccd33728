"""Errors beside those of torch's own fused kernels, on inputs where every key matters."""

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from attention_cases import Call, define, over_cache, paginate, with_gradients
from bounds import assert_matches, expect
from tensors import DTYPES, dtype_id
from torchkeel.flash_attn import flash_attn_func, flash_attn_with_kvcache

each_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=dtype_id)
two_dtypes = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=dtype_id)


def torchs(q, k, v, causal=False):
    """Grouped heads are repeated, since torch's fused kernel for float32 on a GPU takes none."""
    k, v = (t.repeat_interleave(q.shape[2] // t.shape[2], 2) for t in (k, v))
    inputs = (t.transpose(1, 2) for t in (q, k, v))
    return (scaled_dot_product_attention(*inputs, is_causal=causal).transpose(1, 2),)


@each_dtype
@pytest.mark.parametrize(("size", "causal"), [(64, False), (128, True), (256, False)])
def test_training(device, dtype, size, causal):
    inputs = Call([333], [333], 2, 2, size).inputs(device, dtype)
    found = with_gradients(lambda *t: (flash_attn_func(*t, causal=causal),), inputs)
    expected = expect(lambda *t: with_gradients(lambda *u: torchs(*u, causal), t), *inputs)
    assert_matches(found, expected)


@each_dtype
@pytest.mark.parametrize("splits", [0, 1, 7])
def test_decoding(device, dtype, splits):
    inputs = Call([1], [3000], 8, 2, 128).inputs(device, dtype)
    assert_matches([flash_attn_with_kvcache(*inputs, num_splits=splits)], expect(torchs, *inputs))


@two_dtypes
@pytest.mark.parametrize("queries", [1, 40])
@pytest.mark.parametrize("window", [(-1, -1), (2000, 0)], ids=str)
@pytest.mark.parametrize("page_size", [16, 7])
def test_each_key_counts_once(device, dtype, queries, window, page_size):
    """A value is a single 1, so each output is the weight of a few dozen keys."""
    q, k, _ = Call([queries], [3000], 2, 1, 128).inputs(device, dtype)
    v = torch.eye(128).to(k)[torch.arange(3000, device=device) % 127][None, :, None]
    *paged, table = paginate((k / 8, v), [3000], page_size)
    found = flash_attn_with_kvcache(
        q,
        *paged,
        cache_seqlens=3000,
        block_table=table,
        window_size=window,
        return_softmax_lse=True,
    )
    assert_matches(found, over_cache(q, k / 8, v, [3000], window_size=window))


@each_dtype
@pytest.mark.parametrize("lost", [1, 64])
def test_the_bounds_notice_lost_keys(dtype, lost):
    q, k, v = (t[0] for t in Call([1], [3000], 8, 2, 128).inputs("cpu", dtype))
    expected, wrong = expect(define, q, k, v), define(q, k[lost:], v[lost:])
    for index in 0, 1:
        with pytest.raises(AssertionError, match="is allowed"):
            assert_matches([wrong[index]], [expected[index]])


def error_of_mm(terms, like):
    """The relative error of torch's sum of so many times 1.1."""
    ones = torch.ones(1, 1).to(like).expand(16, terms).contiguous()
    return (ones @ ones.mT.mul(1.1) / terms).sub(ones[0, 0] * 1.1).abs().max().item() / 1.1


@pytest.mark.large
@pytest.mark.parametrize(("queries", "splits"), [(1, 0), (1, 1), (20, 0)])
def test_a_sum_over_a_million_keys(device, queries, splits):
    keys = 2**20 if queries == 1 else 2**18
    q = torch.zeros(1, queries, 1, 8, device=device)
    k, v = (q.new_full((1, 1, 1, 8), x).expand(1, keys, 1, 8) for x in (0.0, 1.1))
    out, lse = flash_attn_with_kvcache(q, k, v, num_splits=splits, return_softmax_lse=True)
    # Beside a GEMM that splits its terms, it is the rounding of two levels of sums.
    allowed = max(error_of_mm(keys, q), 2 * keys**0.5 * 2**-24)
    torch.testing.assert_close(out, torch.full_like(out, 1.1), rtol=allowed, atol=0)
    torch.testing.assert_close(lse, torch.full_like(lse, keys).log(), rtol=0, atol=allowed)


@pytest.mark.large
def test_a_gradient_summed_over_many_queries(device):
    queries = 2**18
    q = torch.zeros(1, queries // 2, 2, 8, device=device)
    k, v = torch.ones(2, 1, 1, 1, 8, device=device)
    out = flash_attn_func(q, k, v.requires_grad_())
    (grad,) = torch.autograd.grad(out, v, torch.full_like(out, 1.1))
    allowed = max(error_of_mm(queries, q), 2 * queries**0.5 * 2**-24)
    torch.testing.assert_close(grad / queries, v * 1.1, rtol=allowed, atol=0)


@pytest.mark.large
@two_dtypes
@pytest.mark.parametrize("queries", [1, 20])
def test_peaks_move_between_the_parts_of_a_long_sum(device, dtype, queries):
    call = Call([queries], [40_000], 2, 1, 16)
    q, k, v = call.inputs(device, dtype)
    q[..., 0], k[0, :, 0, 0] = torch.tensor([4, -4]), torch.arange(40_000) // 2000
    found = flash_attn_with_kvcache(q, k, v, num_splits=1, return_softmax_lse=True)
    assert_matches(found, over_cache(q, k, v, [40_000]))
    call.check(device, dtype, (q, k, v))
