"""Attention over a cache, in rows or in pages, against the definition."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import attention_strategies as any_
from attention_cases import Call, define, of_sequence, over_cache, paginate, rotate, starts
from bounds import assert_matches, expect
from tensors import DTYPES, LAYOUTS, dtype_id, poison
from torchkeel.flash_attn import flash_attn_varlen_func, flash_attn_with_kvcache

two_dtypes = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=dtype_id)

EQUAL = {"rtol": 0, "atol": 0}


@pytest.mark.emulated
@given(st.data(), any_.dtypes, any_.head_counts, any_.head_sizes)
def test_with_kvcache(device, data, dtype, heads, size):
    def random(*shape):
        return torch.randn(*shape, device=device).to(dtype)

    def sometimes(strategy):
        return data.draw(st.none() | strategy)

    def indices(values):
        return None if values is None else torch.tensor(values, dtype=torch.int32, device=device)

    ends = data.draw(st.lists(any_.lengths, min_size=1, max_size=3))
    batch, capacity = len(ends), max(ends) + 45
    queries, new = data.draw(st.sampled_from([(1, 0), (1, 1), (3, 3), (4, 0), (2, 5), (40, 40)]))
    begins = sometimes(st.tuples(*(st.integers(0, end) for end in ends)))
    order, page_size = sometimes(st.permutations(range(batch))), sometimes(any_.page_sizes)
    options = data.draw(any_.options(batch, heads[0], device))
    q, (k, v) = random(batch, queries, heads[0], size), random(2, batch, new, heads[1], size)
    more = {"k": k, "v": v} if new else {}
    turned_q, turned_k = q, k
    if new and size > 1 and data.draw(st.booleans()):
        angles = torch.rand(capacity, data.draw(st.integers(1, size // 2)), device=device) * 7
        cos, sin = (
            t.to(data.draw(st.shared(st.sampled_from([dtype, torch.float32]), key=dtype)))
            for t in (angles.cos(), angles.sin())
        )
        interleaved = data.draw(st.booleans())
        more.update(rotary_cos=cos, rotary_sin=sin, rotary_interleaved=interleaved)
        masked = options.get("causal") or max(options.get("window_size", [-1])) >= 0
        turned_q, turned_k = (
            torch.stack(
                [
                    rotate(x[i], cos, sin, end + step * torch.arange(x.shape[1]), interleaved)
                    for i, end in enumerate(ends)
                ]
            )
            for x, step in ((q, bool(masked)), (k, 1))
        )

    before = random(2, batch, capacity, heads[1], size)
    for i, end in enumerate(ends):
        before[:, i, end:] = before[:, i, : begins[i] if begins else 0] = torch.nan
    after = before.clone()
    for i, end in enumerate(ends):
        after[:, i, end : end + new] = torch.stack([turned_k[i], v[i]])

    def stored(caches):
        rows = [order.index(i) for i in range(batch)] if order else list(range(batch))
        if page_size is None:
            return *caches[:, rows], None
        return paginate(caches[:, rows], [ends[i] + new for i in rows], page_size)

    *caches, table = stored(before)
    lengths = indices(ends)
    poison(q)
    found = flash_attn_with_kvcache(
        q,
        *caches,
        cache_seqlens=lengths,
        cache_batch_idx=indices(order),
        cache_leftpad=indices(begins),
        block_table=table,
        num_splits=data.draw(st.sampled_from([0, 1, 3, 8])),
        return_softmax_lse=True,
        **more,
        **options,
    )
    for cache, right in zip(caches, stored(after), strict=False):
        eps = torch.finfo(dtype).eps
        near = {"rtol": eps, "atol": 8 * min(eps, 2**-23)} if turned_k is not k else EQUAL
        torch.testing.assert_close(cache, right, equal_nan=True, **near)
    ends_after = [end + new for end in ends]
    expected = over_cache(turned_q, *after, ends_after, begins, **options)
    assert_matches(found, expected)
    assert lengths.tolist() == ends


@pytest.mark.emulated
@given(st.data(), any_.dtypes, any_.head_counts, any_.head_sizes, any_.page_sizes)
def test_batch_prefill(device, data, dtype, heads, size, page_size):
    pairs = data.draw(st.lists(st.tuples(any_.lengths, any_.lengths), min_size=1, max_size=3))
    check_prefill(
        device,
        dtype,
        pairs,
        heads,
        size,
        page_size,
        data.draw(any_.options(len(pairs), heads[0], device)),
    )


@pytest.mark.large
@pytest.mark.parametrize("size", [64, 128, 192, 256])
@pytest.mark.parametrize("page_size", [16, 40, 256, 3])
def test_long_batch_prefill(gpu, size, page_size):
    pairs = [(900, 2001), (1, 700), (1300, 1300), (0, 5)]
    dtype = torch.float16 if page_size == 256 else torch.bfloat16
    check_prefill(gpu, dtype, pairs, (16, 4), size, page_size, {"window_size": (999, 0)})


@pytest.mark.parametrize("dtype", DTYPES, ids=dtype_id)
@pytest.mark.parametrize("size", [64, 128, 256])
def test_each_type_and_head_size_prefills_and_decodes(gpu, dtype, size):
    check_prefill(gpu, dtype, [(40, 70)], (1, 1), size, 16, {"causal": True})
    q = torch.randn(1, 1, 2, size, device=gpu).to(dtype)
    k, v = torch.randn(2, 1, 40, 1, size, device=gpu).to(dtype)
    caches = k.clone(), v.clone()
    for cache in caches:
        cache[:, -1] = torch.nan
    found = flash_attn_with_kvcache(q, *caches, k[:, -1:], v[:, -1:], cache_seqlens=39)
    assert_matches([found], over_cache(q, k, v, [40])[:1])


def check_prefill(device, dtype, pairs, heads, size, page_size, options):
    queries, keys = zip(*pairs, strict=True)
    q = torch.randn(sum(queries), heads[0], size, device=device).to(dtype)
    k, v = torch.randn(2, len(keys), max(keys), heads[1], size, device=device).to(dtype)
    *paged, table = paginate((k, v), keys, page_size)
    poison(q)
    found = flash_attn_varlen_func(
        q,
        *paged,
        starts(queries, device),
        starts(keys, device),
        max(queries),
        max(keys),
        block_table=table,
        return_attn_probs=True,
        **options,
    )

    def reference(q, k, v):
        results = [
            define(part, k[i, : keys[i]], v[i, : keys[i]], **of_sequence(options, i))
            for i, part in enumerate(q.split(queries))
        ]
        outs, lses = zip(*results, strict=True)
        return torch.cat(outs), torch.cat(lses, 1)

    assert_matches(found[:2], expect(reference, q, k, v))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64], ids=dtype_id)
@pytest.mark.parametrize("splits", [0, 3, 128])
def test_a_long_cache(device, dtype, splits):
    q, k, v = (
        torch.randn(2, *shape, 128, device=device).to(dtype)
        for shape in [(1, 8), (3000, 2), (3000, 2)]
    )
    found = flash_attn_with_kvcache(
        q * 3, k, v, cache_seqlens=2900, num_splits=splits, return_softmax_lse=True
    )
    assert_matches(found, over_cache(q * 3, k, v, [2900] * 2))
    assert_matches([flash_attn_with_kvcache(q, k, v)], over_cache(q, k, v, [3000] * 2)[:1])


@two_dtypes
@pytest.mark.parametrize("group", [1, 7])
def test_tokens_with_many_kv_heads(device, dtype, group):
    """AVX2 takes them in shorter steps. Lengths end at each place in a step."""
    lengths = list(range(35))
    q, k, v = (
        torch.randn(len(lengths), *shape, 120, device=device).to(dtype)
        for shape in [(1, 9 * group), (34, 9), (34, 9)]
    )
    *paged, table = paginate((k, v), lengths, 2, torch.nan)
    options = {"cache_seqlens": torch.tensor(lengths, device=device), "return_softmax_lse": True}
    expected = over_cache(q, k, v, lengths)
    assert_matches(flash_attn_with_kvcache(q, k, v, **options), expected)
    found = flash_attn_with_kvcache(q, *paged, block_table=table, num_splits=2, **options)
    assert_matches(found, expected)


@pytest.mark.parametrize("size", [64, 104, 256])
@pytest.mark.parametrize(("batch", "queries"), [(1, 1), (9, 5), (40, 1)])
def test_decoding_with_fewer_and_more_tiles_than_multiprocessors(real_gpu, size, batch, queries):
    q, k, v = (
        torch.randn(batch, *shape, size, device=real_gpu).half()
        for shape in [(queries, 16), (2500, 4), (2500, 4)]
    )
    ends = torch.randint(2500, [batch], device=real_gpu)
    for lengths, listed in [(None, [2500] * batch), (ends, ends.tolist())]:
        poison(q)
        found = flash_attn_with_kvcache(
            q * 3, k, v, cache_seqlens=lengths, causal=True, return_softmax_lse=True
        )
        assert_matches(found, over_cache(q * 3, k, v, listed, causal=True))


@two_dtypes
@pytest.mark.parametrize("sizes", [(192, 128), (64, 128), (40, 7)], ids=str)
@pytest.mark.parametrize(("queries", "splits"), [(1, 1), (2, 3), (150, 0)])
def test_values_with_a_head_size_of_their_own(device, dtype, sizes, queries, splits):
    q, k, v = Call([queries] * 2, [400] * 2, 4, 2, sizes[0], value_size=sizes[1]).inputs(
        device, dtype
    )
    *paged, table = paginate([torch.cat([t[:, :-1], t[:, :1]], 1) for t in (k, v)], [400] * 2, 16)
    options = {"cache_seqlens": 399, "block_table": table, "num_splits": splits}
    found = flash_attn_with_kvcache(q, *paged, k[:, -1:], v[:, -1:], **options)
    assert_matches([found], over_cache(q, k, v, [400] * 2)[:1])


@two_dtypes
def test_splits_that_see_no_key(device, dtype):
    q, k, v = (torch.randn(2, n, 2, 64, device=device).to(dtype) for n in (1, 300, 300))
    lengths = torch.tensor([0, 1], device=device)
    poison(q)
    out, lse = flash_attn_with_kvcache(
        q, k, v, cache_seqlens=lengths, num_splits=8, return_softmax_lse=True
    )
    assert (out[0] == 0).all()
    assert (lse[0] == -torch.inf).all()
    torch.testing.assert_close(out[1, 0], v[1, 0])


@two_dtypes
@pytest.mark.parametrize("page_size", [4, 16])
@pytest.mark.parametrize("queries", [1, 40])
def test_rubbish_in_unused_slots_changes_no_bit(device, dtype, page_size, queries):
    q, k, v = (torch.randn(1, n, 2, 64, device=device).to(dtype) for n in (queries, 64, 64))

    def run(fill):
        *paged, table = paginate((k, v), [13], page_size, fill)
        return flash_attn_with_kvcache(q, *paged, cache_seqlens=13, block_table=table)

    assert torch.equal(run(torch.nan), run(0.0))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_cache_that_is_a_view_is_written_in_place(device, layout):
    q, new, caches = (torch.randn(2, 2, n, 2, 64, device=device).bfloat16() for n in (3, 3, 50))
    views = [LAYOUTS[layout](cache.clone()) for cache in caches]
    out = flash_attn_with_kvcache(
        q[0], *views, *map(LAYOUTS[layout], new), cache_seqlens=20, causal=True
    )
    caches[:, :, 20:23] = new
    assert torch.equal(torch.stack(views), caches)
    assert_matches([out], over_cache(q[0], *caches, [23, 23], causal=True)[:1])


@pytest.mark.parametrize("queries", [1, 40])
def test_pages_past_2_to_the_31(device, queries):
    # Only the pages in use are ever touched, so on the CPU the rest takes no memory.
    pages = torch.empty(2**21 + 4, 16, 1, 64, dtype=torch.bfloat16, device=device)
    table = torch.tensor([[2**21 + 3, 0, 2**21 + 1]], dtype=torch.int32, device=device)
    q, k = (torch.randn(1, n, 1, 64, device=device).bfloat16() for n in (queries, 41))
    out = flash_attn_with_kvcache(q, pages, pages, k, k, cache_seqlens=0, block_table=table)
    assert torch.equal(pages[2**21 + 3], k[0, :16])
    assert_matches([out], over_cache(q, k, k, [41])[:1])
