"""Calls that are long enough for a GPU to take its one pass of backward, or to split the keys."""

from dataclasses import replace

import pytest
import torch

import torchkeel
from attention_cases import Call, with_gradients
from bounds import assert_matches, expect
from byte_cases import BYTES, Step
from masked_cases import Masked, dense_of, documents
from streams import capture, replays
from tensors import dtype_id
from torchkeel.flash_attn import flash_attn_with_kvcache

SKEWED = [2900, 1, 130, 0, 700, 5000, 64, 1500]
CAUSAL = {"causal": True}
TRAINING = {
    "full": {"queries": [333] * 2, "keys": [730] * 2},
    "causal": {"queries": [1501], "keys": [1501], "options": CAUSAL},
    "window": {"queries": [700], "keys": [900], "options": {"window_size": (750, 30)}},
    "softcap": {"queries": [70], "keys": [800], "options": {"softcap": 3.0}},
    "packed": {
        "queries": [701, 0, 5, 130],
        "keys": [801, 77, 0, 2100],
        "spare": (3, 2),
        "options": CAUSAL,
    },
}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=dtype_id)
@pytest.mark.parametrize("size", [40, 64, 80, 96, 128])
@pytest.mark.parametrize("case", TRAINING)
def test_gradients_over_many_keys(real_gpu, dtype, size, case):
    Call(**TRAINING[case], size=size).check(real_gpu, dtype)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=dtype_id)
@pytest.mark.parametrize("heads", [2, 16])
@pytest.mark.parametrize(
    "options", [{}, CAUSAL, {"softcap": 3.0, "window_size": (2400, 137)}], ids=str
)
def test_thousands_of_keys_in_the_widest_steps(real_gpu, dtype, heads, options):
    call = Call([701, 0, 130], [2731, 2700, 2593], heads, 2, 120, options=options, spare=(3, 2))
    call.check(real_gpu, dtype)


@pytest.mark.parametrize("size", [64, 128])
def test_tiles_of_keys_share_out_many_heads(real_gpu, size):
    Call([5000], [720], 12, 1, size).check(real_gpu, torch.bfloat16)


@pytest.mark.parametrize("size", [64, 128])
def test_tiles_of_keys_share_out_their_heads_under_a_mask(real_gpu, size):
    rule, shape = documents([1900, 1, 130, 1070], real_gpu), (None, None, 3101, 3101)
    mask, dense = (
        torchkeel.block_mask(rule, *shape, device=real_gpu),
        dense_of(rule, *shape, real_gpu),
    )
    Masked([3101], [3101], 8, 1, size, mask=mask, dense=dense).check(real_gpu, torch.bfloat16)


@pytest.mark.parametrize("size", [64, 128])
def test_keys_past_the_end_add_nothing_to_a_query_whose_scores_are_low(real_gpu, size):
    call = Call([70], [750], size=size)
    q, k, v = call.inputs(real_gpu, torch.bfloat16)
    q[..., 0], k[..., 0] = -64, 32
    call.check(real_gpu, torch.bfloat16, (q, k, v))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=dtype_id)
@pytest.mark.parametrize("size", [64, 128])
def test_a_nan_stays_in_its_long_sequence(real_gpu, dtype, size):
    call = Call([30] * 3, [800] * 3, size=size, spare=(0, 0))
    q, k, v = call.inputs(real_gpu, dtype)
    k[800:1600, :, 0] = v[800:1600] = torch.nan
    for tensor in with_gradients(call.ours, (q, k, v))[2:]:
        assert [bool(part.isnan().any()) for part in tensor.chunk(3)] == [False, True, False]


@pytest.mark.parametrize(("size", "keys"), [(64, 512), (128, 512), (256, 512), (128, 2560)])
def test_dropout_over_many_keys(real_gpu, size, keys):
    call = Masked([150], [keys], 2, 1, size, options={"dropout": 0.25})
    q, k, _ = call.inputs(real_gpu, torch.float32)
    plain = call.ours
    call.ours = lambda *inputs: (torch.manual_seed(5), plain(*inputs))[1]
    values = torch.eye(keys, device=real_gpu)[None, :, None].split(512, -1)
    weights = torch.cat([call.ours(q * 0, k, v)[0] for v in values], -1)
    call.kept = (weights.transpose(1, 2) > 0) / 0.75
    call.check(real_gpu, torch.bfloat16)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=dtype_id)
def test_a_cuda_graph_replays_the_one_pass(real_gpu, dtype):
    call = Call([300], [900], size=128)
    leaves = [tensor.requires_grad_() for tensor in call.inputs(real_gpu, dtype)]
    grad = torch.randn_like(leaves[0])

    def gradients(function, inputs):
        return torch.autograd.grad(function(*inputs)[0], inputs, grad.to(inputs[0]))

    graph, found = capture(
        real_gpu, lambda: gradients(lambda *t: [torchkeel.attention(*t)], leaves)
    )
    for _ in range(2):
        grad.normal_()
        graph.replay()
        assert_matches(found, expect(lambda *t: gradients(call.exact, t), *leaves))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=dtype_id)
def test_torchs_switch_makes_backward_deterministic(real_gpu, dtype):
    call = Call([2000], [2000], 8, 2)
    inputs = call.inputs(real_gpu, dtype)
    torch.use_deterministic_algorithms(True)
    try:
        first, *others = (with_gradients(call.ours, inputs) for _ in range(10))
    finally:
        torch.use_deterministic_algorithms(False)
    assert all(all(map(torch.equal, first, other)) for other in others)


@pytest.mark.parametrize("size", [40, 128])
@pytest.mark.parametrize("has_bias", [False, True])
def test_deterministic_gradients_in_float32(real_gpu, size, has_bias):
    call = Masked([333, 70], [730, 901], size=size, packed=True)
    call.bias = torch.randn(333, 901, device=real_gpu) if has_bias else None
    call.options = {**CAUSAL, "deterministic": True}
    call.check(real_gpu, torch.float32)


# Each has enough keys, and enough tiles of them, for the one pass to add its sums in order.
ORDERED = {
    "full": {"queries": [333] * 3, "keys": [2900] * 3},
    "causal": {"queries": [1101] * 2, "keys": [4330] * 2, "options": CAUSAL},
    "softcap": {"queries": [700] * 3, "keys": [2900] * 3, "options": {"softcap": 3.0}},
    "packed": {
        "queries": [701, 0, 5, 1130],
        "keys": [3801, 77, 0, 5100],
        "spare": (3, 2),
        "options": CAUSAL,
    },
}


@pytest.mark.parametrize("size", [96, 128])
@pytest.mark.parametrize("case", ORDERED)
def test_deterministic_gradients_over_many_keys(real_gpu, size, case):
    call = Call(**ORDERED[case], heads=8, kv_heads=4, size=size)
    call.ours = replace(call, options={**call.options, "deterministic": True}).ours
    call.check(real_gpu, torch.bfloat16)
    inputs = call.inputs(real_gpu, torch.bfloat16)
    first, *others = (with_gradients(call.ours, inputs) for _ in range(10))
    assert all(all(map(torch.equal, first, other)) for other in others)


@pytest.mark.parametrize(
    ("size", "keys"), [*((n, 601) for n in (64, 72, 96, 128, 256)), (128, 563), (128, 2601)]
)
@pytest.mark.parametrize("options", [{}, CAUSAL, {"softcap": 3.0}], ids=str)
def test_a_sequence_has_the_same_bits_in_a_batch_that_fills_the_gpu(real_gpu, size, keys, options):
    call = Call([601] * 16, [keys] * 16, size=size, options=options)
    inputs = call.inputs(real_gpu, torch.bfloat16)
    call.check(real_gpu, torch.bfloat16, inputs)
    alone = torchkeel.attention(*(tensor[:1] for tensor in inputs), **options)
    assert torch.equal(alone, torchkeel.attention(*inputs, **options)[:1])


@pytest.mark.parametrize("length", [129, 197, 256])
@pytest.mark.parametrize("options", [{}, CAUSAL, {"window_size": (70, 3)}], ids=str)
def test_a_large_batch_of_sequences_that_have_one_tile_each(real_gpu, length, options):
    call = Call([length] * 24, [length] * 24, 12, 4, options=options)
    inputs = call.inputs(real_gpu, torch.bfloat16)
    out, *_ = call.check(real_gpu, torch.bfloat16, inputs)
    if "window_size" not in options:  # whose blocks of keys start where their tile's do
        assert torch.equal(call.ours(*(tensor[:1] for tensor in inputs))[0], out[:1])


@pytest.mark.parametrize("sizes", [(192, 128), (200, 200), (256, 256)], ids=str)
@pytest.mark.parametrize("options", [CAUSAL, {"softcap": 3.0, "window": (333, 50)}], ids=str)
def test_gradients_of_heads_that_take_a_pair_of_warps(real_gpu, sizes, options):
    call = Masked([701, 0, 130], [801, 77, 900], 4, 2, *sizes, True, options=options)
    call.check(real_gpu, torch.bfloat16)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=dtype_id)
@pytest.mark.parametrize("size", [64, 128, 256, 320])
@pytest.mark.parametrize("kind", ["documents", "dense", "bias", "odd bias"])
def test_pairs_over_many_tiles(real_gpu, dtype, size, kind):
    length = 901 if kind == "odd bias" else 900
    of_documents = documents([300, 1, 130, 400, length - 831], real_gpu)

    def rule(b, h, q, k):
        return of_documents(b, h, q, k) | ((h == 1) & (k > 800))

    call = Masked([length] * 2, [length] * 2, size=size)
    shape = None, 4, length, length
    if kind == "documents":
        call.mask = torchkeel.block_mask(rule, *shape, device=real_gpu)
        call.dense = dense_of(rule, *shape, real_gpu)
    elif kind == "dense":
        call.mask, call.options = dense_of(rule, *shape, real_gpu), {"window": (333, None)}
    else:
        call.bias = torch.randn(4, length, length, device=real_gpu).to(dtype)
    call.check(real_gpu, dtype)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=dtype_id)
@pytest.mark.parametrize("size", [64, 104, 128])
@pytest.mark.parametrize("options", [{}, CAUSAL, {"softcap": 3.0}], ids=str)
def test_a_mask_over_many_keys_whose_heads_are_not_grouped(real_gpu, dtype, size, options):
    mask = torch.rand(2, 1, 333, 901, device=real_gpu) < 0.6
    mask[..., 200:600] = False
    Masked([333] * 2, [901] * 2, 3, 3, size, mask=mask, options=options).check(real_gpu, dtype)


@pytest.mark.parametrize("own", [torch.float16, torch.float32], ids=dtype_id)
@pytest.mark.parametrize("size", [40, 128])
@pytest.mark.parametrize("options", [CAUSAL, {"softcap": 3.0, "window": (700, 50)}], ids=str)
def test_a_bias_and_a_mask_over_long_packed_sequences(real_gpu, own, size, options):
    call = Masked([701, 0, 130], [1300, 77, 901], size=size, packed=True, options=options)
    call.bias = torch.randn(701, 1300, device=real_gpu).to(own)
    call.mask = torch.rand(3, 1, 701, 1300, device=real_gpu) < 0.7
    call.check(real_gpu, torch.float16)


def test_a_mask_with_long_runs_of_hidden_blocks(real_gpu):
    def rule(b, h, q, k):
        return (k < 5) | (k // 100 == 70) | (k > 13000 + q)

    shape = None, None, 140, 13200
    mask, dense = (
        torchkeel.block_mask(rule, *shape, device=real_gpu),
        dense_of(rule, *shape, real_gpu),
    )
    Masked([140], [13200], 2, 1, 64, mask=mask, dense=dense).check(real_gpu, torch.bfloat16)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=dtype_id)
@pytest.mark.parametrize("sizes", [(576, 512), (512, 512), (264, 576), (64, 320)], ids=str)
def test_wide_heads_over_many_tiles(real_gpu, dtype, sizes):
    Masked([200, 3], [300, 700], 4, 2, *sizes, True, options=CAUSAL).check(real_gpu, dtype)


@pytest.mark.parametrize("size", [64, 128, 256, 512])
@pytest.mark.parametrize("page_size", [0, 16])
@pytest.mark.parametrize(
    ("queries", "heads"), [(1, (8, 2)), (5, (14, 2)), (1, (64, 1)), (70, (6, 2))], ids=str
)
def test_caches_of_unequal_length(real_gpu, size, page_size, queries, heads):
    step = Step([queries] * 8, SKEWED, heads, size, None, False, page_size, options=CAUSAL)
    step.check(real_gpu, torch.bfloat16)


@pytest.mark.parametrize("size", [64, 128, 256, 512])
@pytest.mark.parametrize("page_size", [0, 16])
@pytest.mark.parametrize(
    ("batch", "queries", "heads"),
    [(8, 1, (8, 2)), (40, 1, (8, 8)), (8, 5, (14, 2)), (8, 1, (64, 1)), (3, 70, (6, 2))],
    ids=str,
)
def test_caches_of_nearly_equal_length(real_gpu, size, page_size, batch, queries, heads):
    ends = [(9000 if batch < 40 else 1100) - i * 7 % 30 for i in range(batch)]
    step = Step([queries] * batch, ends, heads, size, None, False, page_size, appends=False)
    step.check(real_gpu, torch.bfloat16)


@pytest.mark.parametrize("stored", [None, torch.int8], ids=str)
@pytest.mark.parametrize("size", [48, 128, 256])
@pytest.mark.parametrize("page_size", [0, 16])
@pytest.mark.parametrize("ends", [[700], [1500, 3], [1100, 0, 517, 1030]], ids=str)
def test_caches_that_a_cluster_takes(real_gpu, stored, size, page_size, ends):
    step = Step([3] * len(ends), ends, (20, 4), size, stored, False, page_size, options=CAUSAL)
    step.check(real_gpu, torch.float16)


@pytest.mark.parametrize("stored", [None, *BYTES], ids=str)
@pytest.mark.parametrize("size", [64, 128, 256])
@pytest.mark.parametrize("window", [-1, 1001])
@pytest.mark.parametrize("prefill", [1, 150])
def test_a_step_over_caches_of_unequal_length(real_gpu, stored, size, window, prefill):
    queries, options = [1, prefill, 1, 0, 1, 1, prefill, 1], {"window_size": (window, 0)}
    Step(queries, SKEWED, (8, 2), size, stored, True, 16, options=options).check(
        real_gpu, torch.bfloat16
    )


@pytest.mark.parametrize("batch", [1, 70, 1021, 1030])
@pytest.mark.parametrize("heads", [2, 24])
def test_one_long_cache_among_short_ones(real_gpu, batch, heads):
    ends = [3000 if i == batch * 2 // 3 else i % 50 for i in range(batch)]
    Step([1] * batch, ends, (heads, 1), 16, appends=False).check(real_gpu, torch.float16)


@pytest.mark.parametrize("queries", [1, 9])
@pytest.mark.parametrize("used", [SKEWED, [5000, 4990] * 4, [900, 1]], ids=str)
def test_sinks_and_a_mask_over_caches_of_unequal_length(real_gpu, queries, used):
    batch, keys = len(used), max(used)
    call = Masked([queries] * batch, [keys] * batch, 8, 2, 64, used_k=used)
    call.sinks = torch.full((8,), 6.0, device=real_gpu)
    call.check(real_gpu, torch.bfloat16)
    call.mask = torch.rand(batch, 1, 1, keys, device=real_gpu) < 0.5
    call.check(real_gpu, torch.bfloat16)


@pytest.mark.parametrize(("batch", "keys"), [(2, 1000), (8, 9000)])
@pytest.mark.parametrize("heads", [8, 128])
def test_a_length_past_its_cache_spoils_its_sequence_alone(real_gpu, batch, keys, heads):
    q, k = (torch.randn(batch, *n, 64, device=real_gpu).half() for n in [(1, heads), (keys, 2)])
    ends = torch.full([batch], keys, device=real_gpu)
    sound = flash_attn_with_kvcache(q, k, k, cache_seqlens=ends)
    ends[1] += 1
    sound[1] = torch.nan
    found = flash_attn_with_kvcache(q, k, k, cache_seqlens=ends)
    torch.testing.assert_close(found, sound, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("heads", [(8, 2), (64, 1)], ids=str)
def test_a_bad_page_in_one_split_spoils_its_sequence_alone(real_gpu, heads):
    step = Step([1] * 8, SKEWED, heads, packed=False, page_size=16, appends=False)
    arguments = step.arguments(real_gpu, torch.bfloat16)
    arguments["block_table"][5, 200] = -3
    spoilt = flash_attn_with_kvcache(**arguments).isnan().flatten(1)
    assert spoilt[5].all()
    assert spoilt.any(1).sum() == 1


@pytest.mark.parametrize("heads", [(8, 2), (64, 1)], ids=str)
def test_a_cuda_graph_plans_for_the_lengths_of_each_replay(real_gpu, heads):
    q = torch.randn(8, 1, heads[0], 64, device=real_gpu).half()
    k, v = torch.randn(2, 8, 5000, heads[1], 64, device=real_gpu).half()
    ends = torch.tensor(SKEWED, device=real_gpu)
    replays(
        real_gpu,
        lambda: [flash_attn_with_kvcache(q, k, v, cache_seqlens=ends)],
        lambda: ends.random_(5000),
    )


def test_a_window_that_starts_within_a_page_reads_nothing_before_the_cache(real_gpu):
    """Each cache is large enough for an allocation of its own, before which nothing is mapped."""
    for _ in range(3):
        torch.cuda.empty_cache()
        step = Step([200], [20000], (8, 8), 128, None, False, 16, options={"window_size": (301, 0)})
        step.check(real_gpu, torch.bfloat16)


@pytest.mark.parametrize(
    ("name", "place", "value", "spoilt"),
    [
        ("block_table", (5, 200), -3, [5]),
        ("cache_seqlens", 2, -1, [2]),
        ("cu_seqlens_q", 3, 99, [*range(8)]),
    ],
)
@pytest.mark.parametrize("heads", [(8, 2), (64, 1)], ids=str)
def test_a_bad_index_in_a_planned_step(real_gpu, heads, name, place, value, spoilt):
    step = Step([1] * 8, SKEWED, heads, packed=True, page_size=16, appends=False)
    arguments = step.arguments(real_gpu, torch.bfloat16)
    arguments[name][place] = value
    out, lse = flash_attn_with_kvcache(**arguments, return_softmax_lse=True)
    for found in out.isnan().flatten(1)[1:9], lse.isnan().T[1:9]:
        assert found[spoilt].all()
        assert found.any(1).sum() == len(spoilt)
