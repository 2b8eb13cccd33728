"""Indices out of range: an error or NaN where a call needs them, and no harm where it doesn't."""

import pytest
import torch

from attention_cases import Call, over_cache, paginate, starts, with_gradients
from bounds import assert_matches
from torchkeel.flash_attn import flash_attn_varlen_func, flash_attn_with_kvcache

CAPACITY, PAGE = 208, 16
few_and_many = pytest.mark.parametrize("queries", [1, 40])


def step(device, queries, paged):
    """Three sequences that each add `queries` tokens. The second is the one to spoil."""
    call = Call([queries] * 3, [CAPACITY] * 3, 2, 1, 128)
    q, k_cache, v_cache = call.inputs(device, torch.bfloat16)
    table = None
    if paged:
        k_cache, v_cache, table = paginate((k_cache, v_cache), [CAPACITY] * 3, PAGE, 0.0)
    angles = torch.rand(190, 8, device=device)
    return {
        "q": q,
        "k_cache": k_cache,
        "v_cache": v_cache,
        "k": q[:, :, :1] + 1,
        "v": q[:, :, :1] + 2,
        "rotary_cos": angles.cos(),
        "rotary_sin": angles.sin(),
        "cache_seqlens": torch.tensor([70, 144, 9], device=device),
        "cache_batch_idx": torch.tensor([2, 1, 0], device=device),
        "block_table": table,
        "causal": True,
        "return_softmax_lse": True,
    }


def copied(arguments):
    return {name: v.clone() if torch.is_tensor(v) else v for name, v in arguments.items()}


# An argument, the place in it, and a value out of range.
FAULTS = [
    ("block_table", (1, 0), -1),
    ("block_table", (1, 4), 41),
    ("block_table", (1, 9), -1),  # where the first new token goes
    ("cache_batch_idx", 1, 3),
    ("cache_batch_idx", 1, -1),
    ("cache_seqlens", 1, CAPACITY),
    ("cache_seqlens", 1, 190),  # past the angles
    ("cache_seqlens", 1, -5),
    ("cache_seqlens", 1, 2**32 + 7),
    ("cache_leftpad", 1, -1),
    ("cache_leftpad", 1, 200),
]


@pytest.mark.emulated
@few_and_many
@pytest.mark.parametrize("splits", [1, 3])
@pytest.mark.parametrize(("name", "place", "value"), FAULTS, ids=str)
def test_a_bad_index_gives_its_sequence_nan(gpu, queries, splits, name, place, value):
    good = step(gpu, queries, paged=name == "block_table") | {"num_splits": splits}
    if name == "cache_leftpad":
        good[name] = torch.zeros_like(good["cache_seqlens"])
    bad = copied(good)
    bad[name][place] = value
    found, expected = flash_attn_with_kvcache(**bad), flash_attn_with_kvcache(**good)
    for ours, right in zip(found, expected, strict=True):
        assert ours[1].isnan().all()
        assert torch.equal(ours[::2], right[::2])
    others = good["block_table"][::2] if name == "block_table" else slice(None, None, 2)
    for cache in "k_cache", "v_cache":
        assert torch.equal(bad[cache][others], good[cache][others])


@pytest.mark.emulated
def test_a_key_that_could_not_be_rotated_stays_nan(gpu):
    call = step(gpu, 1, paged=False)
    call["cache_seqlens"][1] = 190
    flash_attn_with_kvcache(**call)
    later = flash_attn_with_kvcache(call["q"], call["k_cache"], call["v_cache"])
    assert later.isnan().flatten(1).all(1).tolist() == [False, True, False]


@pytest.mark.emulated
@few_and_many
@pytest.mark.parametrize("fault", ["page", "length"])
def test_a_bad_index_in_batch_prefill(gpu, queries, fault):
    call = step(gpu, queries, paged=True)
    lengths, table = [70, 144, 50], call["block_table"]

    def run():
        ends = starts([queries] * 3, gpu), starts(lengths, gpu)
        inputs = call["q"].flatten(0, 1), call["k_cache"], call["v_cache"]
        out = flash_attn_varlen_func(*inputs, *ends, 0, 0, causal=True, block_table=table)
        return out.view_as(call["q"])

    expected = run()
    if fault == "page":
        table[1, 8] = -1
    else:
        lengths[1] = CAPACITY + 1
    found = run()
    assert found[1].isnan().all()
    assert torch.equal(found[::2], expected[::2])


@pytest.mark.emulated
@pytest.mark.parametrize("side", [0, 1], ids=["queries", "keys"])
@pytest.mark.parametrize("bad", [[0, 50, 30, 60], [0, 20, 40, 61], [-1, 20, 40, 60]], ids=str)
def test_bad_starts_give_nan_in_every_row_and_gradient(gpu, side, bad):
    inputs = Call([60], [60], 2, 1, 128, spare=(0, 0)).inputs(gpu, torch.bfloat16)
    ends = [starts([20] * 3, gpu)] * 2
    ends[side] = torch.tensor(bad, device=gpu)

    def run(*inputs):
        return flash_attn_varlen_func(*inputs, *ends, 0, 0, return_attn_probs=True)[:2]

    assert all(result.isnan().all() for result in with_gradients(run, inputs))


@few_and_many
def test_wild_indices_stay_inside_the_tensors(gpu, queries):
    memory = torch.full((2, 12, 16, 2, 128), 7.0, device=gpu, dtype=torch.bfloat16)
    k_cache, v_cache = memory[:, 2:-2].normal_()
    q = torch.randn(4, queries, 2, 128, device=gpu).bfloat16()
    wild = torch.tensor([2**62, -(2**62), 2**31 - 1, -1, 3], device=gpu)
    for table in (None, wild.expand(4, -1)):
        for indices in ({}, {"cache_batch_idx": wild[1:], "cache_leftpad": wild[1:]}):
            new = q[:, :1]
            out = flash_attn_with_kvcache(
                q, k_cache, v_cache, new, new, cache_seqlens=wild[:4], block_table=table, **indices
            )
            assert out.isnan().all()
    flat = q.flatten(0, 1).requires_grad_()
    flash_attn_varlen_func(flat, k_cache, v_cache, wild, wild, 1, 1, block_table=wild.expand(4, -1))
    flash_attn_varlen_func(flat, flat, flat, wild, wild.flip(0), 1, 1).sum().backward()
    assert flat.grad.isnan().all()
    assert (memory[:, :2] == 7).all()
    assert (memory[:, -2:] == 7).all()


@pytest.fixture(params=["", "1"], ids=["unchecked", "checked"])
def _either_check(request, monkeypatch):
    monkeypatch.setenv("TORCHKEEL_CHECK", request.param)


@pytest.mark.emulated
@pytest.mark.usefixtures("_either_check")
@pytest.mark.parametrize("page_size", [16, 256, 5])
@pytest.mark.parametrize(("queries", "left"), [(1, 30), (70, 127), (20, 3), (200, 0)])
def test_what_lies_behind_a_window_may_hold_anything(device, page_size, queries, left):
    q, k, v = Call([queries], [1000], 2, 1, 128).inputs(device, torch.bfloat16)
    unseen = 1000 - queries - left
    options = {"window_size": (left, 0)}
    expected = over_cache(q, k, v, [1000], **options)[:1]
    k[:, :unseen] = v[:, :unseen] = torch.nan
    *paged, table = paginate((k, v), [1000], page_size)
    table[:, : unseen // page_size] = -1
    found = flash_attn_with_kvcache(q, *paged, cache_seqlens=1000, block_table=table, **options)
    assert_matches([found], expected)
    ends = starts([queries], device), starts([1000], device)
    found = flash_attn_varlen_func(q[0], *paged, *ends, 0, 0, block_table=table, **options)
    assert_matches([found[None]], expected)
    assert_matches([flash_attn_with_kvcache(q, k, v, **options)], expected)


@pytest.mark.emulated
@pytest.mark.usefixtures("_either_check")
@few_and_many
@pytest.mark.parametrize("appends", [False, True])
@pytest.mark.parametrize("marked", ["block_table", "cache_batch_idx"])
def test_an_idle_sequence(device, queries, appends, marked):
    busy = step(device, queries, paged=marked == "block_table")
    if not appends:
        busy |= dict.fromkeys(["k", "v", "rotary_cos", "rotary_sin"])
    idle, before = copied(busy), copied(busy)
    idle["cache_seqlens"][1], idle[marked][1] = 0, -1
    (out, lse), (expected, _) = flash_attn_with_kvcache(**idle), flash_attn_with_kvcache(**busy)
    assert torch.equal(out[::2], expected[::2])
    assert (out[1] == 0).all()
    assert (lse[1] == -torch.inf).all()
    own = busy["block_table"][1] if marked == "block_table" else 1
    for cache in "k_cache", "v_cache":
        busy[cache][own] = before[cache][own]
        assert torch.equal(idle[cache], busy[cache])


@pytest.mark.usefixtures("_either_check")
def test_a_sequence_without_queries_needs_no_pages(device):
    q, k, v = Call([40], [32], 2, 1, 128).inputs(device, torch.bfloat16)
    pages = (t.view(2, 16, 1, 128) for t in (k, v))
    table = torch.tensor([[-1, -1], [0, 1]], device=device)
    ends = starts([0, 40], device), starts([32, 32], device)
    found = flash_attn_varlen_func(q[0], *pages, *ends, 0, 0, block_table=table)
    assert_matches([found[None]], over_cache(q, k, v, [32])[:1])
