"""Dropout. Values that make an identity matrix show which weights were kept."""

import pytest
import torch

from attention_cases import define, with_gradients
from bounds import assert_matches, expect
from tensors import dtype_id
from torchkeel.flash_attn import flash_attn_func


def seeded(*inputs, seed=5, **options):
    torch.manual_seed(seed)
    return flash_attn_func(*inputs, **options)


def kept(device, batch, queries, keys, heads, p, seed=5):
    """`[batch, heads, queries, keys]`"""
    q = torch.zeros(batch, queries, heads, keys, device=device)
    v = torch.eye(keys, device=device)[None, :, None].expand(batch, -1, 1, -1)
    return seeded(q, v, v, seed=seed, dropout_p=p).transpose(1, 2) > 0


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64], ids=dtype_id)
@pytest.mark.parametrize(
    ("size", "options"), [(64, {}), (128, {"causal": True, "softcap": 3.0}), (256, {})]
)
def test_forward_and_backward_drop_the_same_weights(device, dtype, size, options):
    factors = kept(device, 2, 70, 150, 4, 0.3).double() / 0.7
    inputs = [
        torch.randn(2, n, h, size, device=device).to(dtype)
        for n, h in [(70, 4), (150, 2), (150, 2)]
    ]

    def exact(*tensors):
        results = [
            define(*rows, kept=f, **options) for *rows, f in zip(*tensors, factors, strict=True)
        ]
        return tuple(map(torch.stack, zip(*results, strict=True)))

    found = with_gradients(
        lambda *t: seeded(*t, dropout_p=0.3, return_attn_probs=True, **options)[:2], inputs
    )
    assert_matches(found, expect(lambda *t: with_gradients(exact, t), *inputs))


@pytest.mark.parametrize("p", [0.1, 0.5])
def test_draws_are_independent(any_device, p):
    mask = kept(any_device, 4, 256, 256, 4, p).double()
    other_seed = kept(any_device, 4, 256, 256, 4, p, seed=6).double()
    assert mask.mean().item() == pytest.approx(1 - p, abs=3e-3)
    for neighbour in (other_seed, mask.mT.roll(1, 3), *(mask.roll(1, dim) for dim in range(4))):
        assert abs(torch.corrcoef(torch.stack([mask.flatten(), neighbour.flatten()]))[0, 1]) < 6e-3


def test_follows_torchs_generator(any_device):
    q = torch.randn(1, 30, 2, 16, device=any_device)
    first, following = seeded(q, q, q, dropout_p=0.5), flash_attn_func(q, q, q, 0.5)
    assert torch.equal(first, seeded(q, q, q, dropout_p=0.5))
    assert not torch.equal(first, following)


def test_no_dropout_draws_nothing():
    q, state = torch.ones(1, 3, 2, 16), torch.get_rng_state()
    flash_attn_func(q, q, q)
    assert torch.equal(torch.get_rng_state(), state)
