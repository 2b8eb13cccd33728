"""Scores that climb or fall along the keys, so that an online softmax must move its peak."""

import pytest
import torch

from attention_cases import Call, define
from bounds import assert_matches, expect
from tensors import dtype_id
from torchkeel.flash_attn import flash_attn_func, flash_attn_with_kvcache

KEYS = 640
_PLACES = torch.arange(KEYS)
# Whole numbers that bf16 holds, so that products are exact.
TRENDS = {
    "slow climb": _PLACES // 40,
    "steep climb": _PLACES // 4,
    "fall": -(_PLACES // 4),
    "early bump": (_PLACES == 50) * 6,
    "early spike": (_PLACES == 50) * 200 - 100,
    "late spike": (_PLACES == KEYS - 30) * 200 - 100,
}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=dtype_id)
@pytest.mark.parametrize("queries", [1, 20])
@pytest.mark.parametrize("trend", TRENDS)
def test_each_head_follows_its_own_peak(device, dtype, queries, trend):
    q = torch.randint(-1, 2, (1, queries, 14, 64)).to(device, dtype)
    k = torch.randint(-1, 2, (1, KEYS, 2, 64)).to(device, dtype)
    v = torch.randn_like(k)
    q[..., 0] = torch.arange(14) % 3 * 8 - 8  # against the trend, blind to it, and with it
    k[..., 0] = TRENDS[trend][:, None]
    found = flash_attn_with_kvcache(q, k, v, num_splits=1, return_softmax_lse=True)
    assert_matches([tensor[0] for tensor in found], expect(define, q[0], k[0], v[0]))


@pytest.mark.parametrize("size", [64, 96, 128, 256])
@pytest.mark.parametrize("options", [{}, {"window_size": (500, 0)}], ids=str)
@pytest.mark.parametrize("trend", TRENDS)
def test_tiles_follow_their_peaks_in_training(real_gpu, size, options, trend):
    call = Call([200], [KEYS], 3, 1, size, options=options)
    q, k, v = call.inputs(real_gpu, torch.float16)
    q[..., 0], k[..., 0] = torch.tensor([-2, 0, 2]), TRENDS[trend][:, None]
    call.check(real_gpu, torch.float16, (q, k, v))


@pytest.mark.parametrize("size", [64, 128, 256])
@pytest.mark.parametrize("keys", [130, KEYS])
@pytest.mark.parametrize("scale", [2.0**-18, 2.0**-4, 2.0**10])
def test_backward_subtracts_all_of_a_high_log_sum_exp(real_gpu, size, keys, scale):
    """Every score is near 600 or -600, where 16 bits of that would show in the values' gradient."""
    call = Call([200], [keys], 2, 1, size, options={"softmax_scale": scale})
    q, k, v = call.inputs(real_gpu, torch.float16)
    q[..., 0], k[..., 0] = torch.tensor([-96, 96]), 100
    call.check(real_gpu, torch.float16, (q / (16 * scale) ** 0.5, k / (16 * scale) ** 0.5, v))


@pytest.mark.parametrize("size", [8, 96, 160, 264])
@pytest.mark.parametrize("lost", [slice(0, 40), slice(290, 310)], ids=["first", "later"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=dtype_id)
def test_keys_whose_scores_are_minus_infinity_count_for_nothing(device, dtype, size, lost):
    q = torch.rand(1, 40, 1, size).add(0.5).to(device, dtype)
    k, v = torch.randn(2, 1, KEYS, 1, size).to(device, dtype)
    kept = torch.ones(KEYS, dtype=torch.bool)
    kept[lost] = False
    expected = expect(define, q[0], k[0, kept], v[0, kept])
    k[:, lost, :, 0] = -torch.inf
    found = flash_attn_with_kvcache(q, k, v, num_splits=1, return_softmax_lse=True)
    assert_matches([tensor[0] for tensor in found], expected)


def one_late_key(device, dtype, queries, size, others):
    """Inputs where query i gives the last key a score of 3 to 9, and the rest `others`."""
    q = torch.zeros(1, queries, 1, size)
    k = torch.zeros(1, len(others) + 1, 1, size)
    q[0, :, 0, 0], q[..., 1] = torch.linspace(3, 9, queries), 1
    k[0, -1, 0, 0], k[0, :-1, 0, 1] = 1, others
    return [tensor.to(device, dtype) for tensor in (q, k, torch.ones_like(k))]


@pytest.mark.parametrize("size", [64, 128, 256])
def test_the_rounding_of_a_dominant_weight_does_not_show(real_gpu, size):
    inputs = one_late_key(real_gpu, torch.bfloat16, 200, size, (_PLACES > 0) * -100)
    assert (flash_attn_func(*inputs, softmax_scale=1.0) == 1).all()


@pytest.mark.parametrize("dropout_p", [0.0, 0.998])
def test_weights_stay_in_range_after_many_equal_keys(real_gpu, dropout_p):
    inputs = one_late_key(real_gpu, torch.float16, 1 << 15, 64, torch.zeros(2048))
    assert flash_attn_func(*inputs, dropout_p, softmax_scale=1.0).isfinite().all()


@pytest.mark.parametrize("size", [64, 128, 256])
def test_later_tokens_change_no_bit_of_earlier_ones(real_gpu, size):
    q, k, v = torch.randn(3, 1, KEYS, 4, size).to(real_gpu, torch.bfloat16)
    before = flash_attn_func(q, k, v, causal=True)
    for tensor in q, k, v:
        tensor[:, 601:] *= 8
    assert torch.equal(flash_attn_func(q, k, v, causal=True)[:, :601], before[:, :601])
