"""Masks, a bias, sinks and unused rows, with their gradients, against the definition."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import attention_strategies as any_
import torchkeel
from attention_cases import with_gradients
from masked_cases import Masked, dense_of, documents
from tensors import dtype_id

two_dtypes = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=dtype_id)
RULES = [
    lambda b, h, q, k: q >= k,
    lambda b, h, q, k: (q - k).abs() < 20 + 60 * h,
    lambda b, h, q, k: (q // 70 == k // 70) | (k < 3 * b),
    lambda b, h, q, k: (q + k + h) % 3 == 0,
    lambda b, h, q, k: (q // 128 + k // 128 + b) % 2 == 0,
]


def sometimes(draw):
    return draw(st.integers(0, 2)) == 1


def broadcast(draw, make, pairs):
    """A tensor that broadcasts to `pairs`, in any order of memory."""
    shape = [size if draw(st.integers(0, 3)) else 1 for size in pairs]
    shape = shape[draw(st.sampled_from([0, 0, 0, 1, 2, 3, 4])) :]
    order = draw(st.permutations(range(len(shape)))) if sometimes(draw) else range(len(shape))
    return make([shape[i] for i in order]).permute([[*order].index(i) for i in range(len(shape))])


@st.composite
def calls(draw, device, dtype, queries=any_.lengths):
    batch, packed = draw(st.integers(1, 2)), sometimes(draw)
    sides = [
        [draw(side) for _ in range(batch)] if packed else [draw(side)] * batch
        for side in (queries, any_.lengths)
    ]
    size = draw(st.sampled_from([16, 64, 7, 128, 40, 256, 272]))
    call = Masked(*sides, *draw(any_.head_counts), size, draw(st.sampled_from([0, 0, 24])), packed)
    call.used_q, call.used_k = (
        [draw(st.integers(0, n)) for n in side] if sometimes(draw) else None for side in sides
    )
    kind = draw(st.sampled_from(["dense", "blocks", None]))
    if kind == "dense":
        share = draw(st.sampled_from([0.7, 0.02, 0.995]))
        call.mask = broadcast(draw, lambda s: torch.rand(s, device=device) < share, call.pairs)
    elif kind == "blocks":
        shape = [draw(st.sampled_from([n, None])) for n in call.pairs[:2]] + [*call.pairs[2:]]
        rule = draw(st.sampled_from(RULES))
        call.mask = torchkeel.block_mask(rule, *shape, device=device)
        call.dense = dense_of(rule, *shape, device)
    if draw(st.booleans()):
        hidden, own = draw(st.sampled_from([0, 0.3])), draw(st.sampled_from([dtype, torch.float32]))

        def bias(shape):
            values = torch.randn(shape).masked_fill(torch.rand(shape) < hidden, -torch.inf)
            return values.to(device, own)

        call.bias = broadcast(draw, bias, call.pairs)
    if sometimes(draw):
        call.sinks = (3 * torch.randn(call.heads)).to(device, dtype)
    reach = st.sampled_from([None, 0, 20, 150])
    choices = {
        "causal": st.just(True),
        "window": st.tuples(reach, reach),
        "scale": st.sampled_from([0.1, -0.05, 0.0]),
        "softcap": st.sampled_from([1.5, 30.0]),
    }
    call.options = {name: draw(values) for name, values in choices.items() if sometimes(draw)}
    return call


@pytest.mark.emulated
@given(st.data(), any_.dtypes)
def test_any_combination(device, data, dtype):
    data.draw(calls(device, dtype)).check(device, dtype)


@given(st.data(), any_.dtypes)
def test_any_combination_in_decoding(device, data, dtype):
    data.draw(calls(device, dtype, st.sampled_from([1, 2]))).check(device, dtype)


@two_dtypes
@pytest.mark.parametrize("summed", range(16), ids=lambda bits: f"{bits:04b}")
def test_a_bias_is_summed_over_what_it_broadcasts(device, dtype, summed):
    shape = [1 if summed >> 3 - i & 1 else n for i, n in enumerate((2, 2, 270, 140))]
    bias, sinks = torch.randn(shape).to(device, dtype), torch.randn(2, device=device)
    Masked([270] * 2, [140] * 2, 2, 1, 16, bias=bias, sinks=sinks).check(device, dtype)


@two_dtypes
@pytest.mark.parametrize("options", [{}, {"causal": True}, {"softcap": 1.5}], ids=str)
def test_sequences_of_many_tiles_share_a_bias(device, dtype, options):
    bias = torch.randn(1, 4, 600, 530).to(device, dtype)
    Masked([600] * 3, [530] * 3, 4, 2, 16, bias=bias, options=options).check(device, dtype)


@two_dtypes
@pytest.mark.parametrize("queries", [1, 40])
@pytest.mark.parametrize("kind", ["mask", "bias", "blocks"])
def test_a_row_that_sees_no_key_gives_zeros(device, dtype, queries, kind):
    def rule(b, h, q, k):
        return (h > 0) & (k > q)

    dense = dense_of(rule, 1, 4, queries, 200, device)
    given = {
        "mask": {"mask": dense},
        "bias": {"bias": torch.zeros(dense.shape, device=device).where(dense, -torch.inf)},
        "blocks": {
            "mask": torchkeel.block_mask(rule, 1, 4, queries, 200, device=device),
            "dense": dense,
        },
    }
    out, lse, of_q, *_ = Masked([queries], [200], **given[kind]).check(device, dtype)
    assert not out[:, :, 0].any()
    assert not of_q[:, :, 0].any()
    assert (lse[:, 0] == -torch.inf).all()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32], ids=dtype_id)
@pytest.mark.parametrize("queries", [1, 40])
def test_the_lowest_number_in_a_bias_is_a_number(device, dtype, queries):
    """transformers hides keys so. Where a row has nothing else, torch weighs all keys alike."""
    bias = torch.zeros(2, 1, 1, 150, device=device, dtype=dtype)
    bias[0, ..., 100:] = bias[1] = lowest = torch.finfo(dtype).min
    call = Masked([queries] * 2, [150] * 2, 2, 2, bias=bias)
    q, k, v = call.inputs(device, dtype)
    q[1] = 0
    out, lse, *grads = with_gradients(call.ours, [q, k, v, bias])
    shorter = torchkeel.attention(q[:1], k[:1, :100], v[:1, :100])
    torch.testing.assert_close(out[:1], shorter, atol=4 * torch.finfo(dtype).eps, rtol=0)
    torch.testing.assert_close(out[1], v[1].mean(0).expand_as(out[1]))
    torch.testing.assert_close(lse[1], torch.full_like(lse[1], lowest), atol=6, rtol=1e-6)
    assert all(grad.isfinite().all() for grad in grads)


@two_dtypes
@pytest.mark.parametrize("queries", [1, 70])
def test_sinks_far_from_the_scores(device, dtype, queries):
    sinks = torch.tensor([-1e4, 200.0, 1e7, 0.0], device=device)
    Masked([queries], [300], sinks=sinks, options={"causal": True}).check(device, dtype)


@two_dtypes
@pytest.mark.parametrize("queries", [1, 70])
def test_a_sink_of_minus_infinity_is_none(device, dtype, queries):
    call = Masked([queries], [50], options={"causal": True})
    inputs, sinks = call.inputs(device, dtype), torch.full((4,), -torch.inf, device=device)
    without = call.check(device, dtype, inputs)
    call.sinks = sinks
    *found, of_sinks = with_gradients(call.ours, [*inputs, sinks])
    torch.testing.assert_close(found, [*without], atol=8 * torch.finfo(dtype).eps, rtol=0.01)
    assert not of_sinks.any()


@two_dtypes
def test_dropout_with_every_feature(device, dtype):
    call = Masked([70], [64], 2, 1, 64, options={"dropout": 0.25})
    q, k, _ = call.inputs(device, torch.float32)

    def seeded(function):
        return lambda *inputs: (torch.manual_seed(5), function(*inputs))[1]

    # With an identity for its values, attention gives its weights.
    weights, _ = seeded(call.ours)(q * 0, k, torch.eye(64, device=device)[None, :, None])
    call.kept = (weights.transpose(1, 2) > 0) / 0.75
    assert 0.7 < call.kept.mean() * 0.75 < 0.8
    call.mask, call.sinks = torch.rand(70, 64, device=device) < 0.8, torch.randn(2, device=device)
    call.bias, call.ours = torch.randn(2, 70, 64).to(device, dtype), seeded(call.ours)
    call.options["softcap"] = 5.0
    call.check(device, dtype)


@two_dtypes
@pytest.mark.parametrize("sizes", [(576, 512), (512, 512), (192, 128)], ids=str)
@pytest.mark.parametrize("queries", [1, 35])
def test_the_head_sizes_of_large_models(device, dtype, sizes, queries):
    Masked([queries], [90], 4, 1, *sizes, options={"causal": True}).check(device, dtype)


@two_dtypes
def test_hidden_blocks_are_not_read(device, dtype):
    """A weight of 0 would carry a NaN from its value into the output."""

    def rule(b, h, q, k):
        return k < 128

    call = Masked(
        [40], [900], 2, 1, mask=torchkeel.block_mask(rule, None, None, 40, 900, device=device)
    )
    q, k, v = call.inputs(device, dtype)
    clean = with_gradients(call.ours, (q, k, v))
    k[:, 256:] = v[:, 256:] = torch.nan
    assert all(map(torch.equal, with_gradients(call.ours, (q, k, v)), clean))


@pytest.mark.large
@two_dtypes
def test_documents_over_many_tiles(device, dtype):
    rule = documents([500, 1, 130, 600, 69], device)
    mask = torchkeel.block_mask(rule, None, None, 1300, 1300, device=device)
    dense = dense_of(rule, None, None, 1300, 1300, device)
    Masked([1300], [1300], 2, 1, 64, mask=mask, dense=dense).check(device, dtype)
    Masked([1300], [1300], 2, 1, 64, mask=dense).check(device, dtype)


@two_dtypes
def test_a_long_cache_has_one_sink_in_all_its_splits(device, dtype):
    mask, sinks = torch.rand(4, 1, 5000, device=device) < 0.5, torch.full((4,), 8.0, device=device)
    Masked([1], [5000], size=16, used_k=[4321], mask=mask, sinks=sinks).check(device, dtype)


def test_gradients_have_the_same_bits_each_time(device):
    bias, sinks = torch.randn(1, 1, 130, 130, device=device), torch.randn(4, device=device)
    call = Masked([130] * 3, [130] * 3, bias=bias, sinks=sinks, options={"deterministic": True})
    inputs = *call.inputs(device, torch.bfloat16), bias, sinks
    assert all(
        map(torch.equal, with_gradients(call.ours, inputs), with_gradients(call.ours, inputs))
    )


def test_any_byte_but_0_is_true(device):
    call = Masked([20], [70], mask=torch.randint(4, (20, 70), device=device).mul(64).byte())
    call.mask, call.dense = call.mask.view(torch.bool), call.mask != 0
    call.check(device, torch.float32)
