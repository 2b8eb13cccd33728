"""Scores and options near the ends of their types."""

import pytest
import torch

from attention_cases import Call, over_cache, with_gradients
from bounds import assert_matches, expect
from tensors import DTYPES, dtype_id
from torchkeel.flash_attn import flash_attn_func, flash_attn_with_kvcache

each_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=dtype_id)
two_dtypes = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=dtype_id)


def assert_rounded(found, exact):
    eps = max(torch.finfo(found.dtype).eps, 8 * torch.finfo(torch.float32).eps)
    torch.testing.assert_close(found.double(), exact.double(), rtol=eps, atol=0)


@pytest.mark.emulated
@each_dtype
@pytest.mark.parametrize("size", [64, 128])
@pytest.mark.parametrize("level", [1e3, 1e4, 3e4])
@pytest.mark.parametrize(("queries", "keys"), [(1, 1), (150, 3)])
def test_equal_keys_share_the_weight_however_large(device, dtype, size, level, queries, keys):
    q, k = (torch.full((1, n, 1, size), level).to(device, dtype) for n in (queries, keys))
    v = torch.arange(1.0, keys + 1)[None, :, None, None].to(k).expand_as(k).clone().requires_grad_()
    out = flash_attn_func(q, k, v)
    out.sum().backward()
    assert_rounded(out, torch.full_like(out, (keys + 1) / 2))
    assert_rounded(v.grad, torch.full_like(v, queries / keys))


@pytest.mark.emulated
@two_dtypes
@pytest.mark.parametrize("splits", [1, 3])
@pytest.mark.parametrize("level", [-3e4, 3e4])
def test_splits_of_unequal_length_merge_however_large(device, dtype, splits, level):
    q = torch.full((1, 1, 1, 128), 3e4).to(device, dtype)
    v = torch.zeros(1, 300, 1, 128).to(q)
    v[:, 240:] = 5
    out = flash_attn_with_kvcache(q, torch.full_like(v, level), v, num_splits=splits)
    assert_rounded(out, torch.ones_like(out))


@pytest.mark.emulated
@two_dtypes
@pytest.mark.parametrize("size", [64, 128, 256, pytest.param(512, marks=pytest.mark.large)])
@pytest.mark.parametrize("queries", [2, 140])
@pytest.mark.parametrize(
    "options",
    [{}, {"softmax_scale": -0.3}, {"causal": True, "alibi": True}, {"dropout_p": 0.5}],
    ids=str,
)
def test_backward_finds_the_key_that_forward_chose(device, dtype, size, queries, options):
    """Scores are millions apart, so each query takes one value, and sends it its gradient."""
    options = dict(options)
    if options.pop("alibi", False):
        options["alibi_slopes"] = torch.tensor([0.3, 0.7], device=device)
    q, k, _ = Call([queries], [200], 2, 2, size).inputs(device, dtype)
    numbers = torch.arange(1, 201, device=device)
    v = numbers[None, :, None, None].to(k).expand_as(k).clone().requires_grad_()
    # A runner-up within about 100 would keep a subnormal weight, which shows after dropout.
    leaves = (q * 4000).requires_grad_(), (k * 1000).requires_grad_(), v
    out = flash_attn_func(*leaves, **options)
    out.sum().backward()
    boost = 2 if "dropout_p" in options else 1
    assert torch.isin(out / boost, torch.arange(201).to(out)).all()
    takers = (out[0, :, :, 0] / boost == numbers[:, None, None]).sum(1)
    assert_rounded(v.grad[0], boost * takers[..., None].expand(-1, -1, size))
    assert all(leaf.grad.isfinite().all() for leaf in leaves)


@pytest.mark.emulated
@two_dtypes
def test_large_scores_do_other_rows_no_harm(device, dtype):
    call = Call([70], [200], size=128, options={"causal": True})
    q, k, v = call.inputs(device, dtype)
    q[:, 30] *= 1e4
    others = torch.arange(70) != 30

    def other_rows(function, inputs):
        out, _, of_q, *_ = with_gradients(function, inputs)
        return out[:, others], of_q[:, others]

    expected = expect(lambda *t: other_rows(call.exact, t), q, k, v)
    assert_matches(other_rows(call.ours, (q, k, v)), expected)


@each_dtype
@pytest.mark.parametrize("softcap", [1e25, 1e36, torch.finfo(torch.float32).max, 1.7e308])
def test_a_vast_softcap_changes_nothing(device, dtype, softcap):
    plain, capped = (Call([20], [70], options=options) for options in ({}, {"softcap": softcap}))
    capped.exact = plain.exact
    capped.check(device, dtype)


@two_dtypes
@pytest.mark.parametrize("options", [{"softcap": 1e-60}, {"softmax_scale": 1e-42}], ids=str)
def test_options_that_flatten_every_score(device, dtype, options):
    q, k, v = Call([20], [70]).inputs(device, dtype)
    found = flash_attn_func(q, k, v, causal=True, **options)
    assert_matches([found], over_cache(q * 0, k, v, [70], causal=True)[:1])


@pytest.mark.parametrize("side", [0, 1])
def test_a_vast_window_rotates_as_any_other_does(device, side):
    q, k, v = Call([5], [5]).inputs(device, torch.float32)
    angles = torch.rand(20, 32, device=device) * 7

    def run(reach):
        caches = torch.ones(2, 1, 20, 2, 64, device=device)
        window = (reach, -1) if side == 0 else (-1, reach)
        rotation = angles.cos(), angles.sin()
        return flash_attn_with_kvcache(q, *caches, k, v, *rotation, 3, window_size=window)

    assert torch.equal(run(10**6), run(2**31 - 1))
    assert torch.equal(run(10**6), run(2**62))
