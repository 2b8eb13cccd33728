"""Scores that climb or fall along the keys, so that an online softmax must move its peak."""

import pytest
import torch

from attention_cases import assert_matches, define
from tensors import dtype_id
from torchkeel.flash_attn import flash_attn_with_kvcache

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
    expected = define(q[0].double(), k[0].double(), v[0].double())
    assert_matches([tensor[0] for tensor in found], expected, dtype)


@pytest.mark.parametrize("size", [8, 96, 160, 264])
@pytest.mark.parametrize("lost", [slice(0, 40), slice(290, 310)], ids=["first", "later"])
def test_keys_whose_scores_are_minus_infinity_count_for_nothing(device, size, lost):
    q = torch.rand(1, 40, 1, size).add(0.5).to(device, torch.bfloat16)
    k, v = torch.randn(2, 1, KEYS, 1, size).to(device, torch.bfloat16)
    kept = torch.ones(KEYS, dtype=torch.bool)
    kept[lost] = False
    expected = define(q[0].double(), k[0, kept].double(), v[0, kept].double())
    k[:, lost, :, 0] = -torch.inf
    found = flash_attn_with_kvcache(q, k, v, num_splits=1, return_softmax_lse=True)
    assert_matches([tensor[0] for tensor in found], expected, torch.bfloat16)
