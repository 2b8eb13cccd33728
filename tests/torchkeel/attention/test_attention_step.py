"""One call for a server's step: prefill and decoding together, 8-bit caches, and `out`."""

from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.flop_counter import FlopCounterMode

import attention_strategies as any_
import torchkeel
from backends import is_gpu
from byte_cases import BYTES, Step
from streams import replays
from tensors import LAYOUTS, dtype_id
from torchkeel.flash_attn import flash_attn_with_kvcache

MIXED = Step([1, 40, 0, 1], [70, 9, 5, 130], page_size=16, options={"causal": True})
OF_BYTES = Step(**vars(MIXED) | {"stored": torch.float8_e4m3fn, "rotary": 8})
EXACTLY = {"rtol": 0, "atol": 0, "equal_nan": True}


def copied(arguments):
    return {name: v.clone() if torch.is_tensor(v) else v for name, v in arguments.items()}


def bits(arguments):
    return [arguments[name].view(torch.uint8) for name in ("k_cache", "v_cache")]


@given(st.data(), any_.head_counts, any_.head_sizes, st.sampled_from([*BYTES, None]))
def test_a_step(device, data, heads, size, stored):
    dtype = data.draw(st.sampled_from([torch.bfloat16, torch.float16, torch.float32]))
    ends = data.draw(st.lists(any_.lengths, min_size=1, max_size=4))
    counts = st.sampled_from([1, 1, 1, 0, 2, 5, 40, 70])
    packed = stored is None or data.draw(st.booleans())
    queries = [data.draw(counts) for _ in ends] if packed else [data.draw(counts)] * len(ends)
    page_size, appends = data.draw(st.just(0) | any_.page_sizes), data.draw(st.booleans())
    rotary = data.draw(st.sampled_from([0, size // 2, size // 4])) if appends else 0
    options = data.draw(any_.options(len(ends), heads[0], device))
    step = Step(queries, ends, heads, size, stored, packed, page_size, appends, rotary, options)
    step.check(device, dtype, num_splits=data.draw(st.sampled_from([0, 0, 3])))


def test_a_step_in_float64(device):
    MIXED.check(device, torch.float64)


@pytest.mark.large
@pytest.mark.parametrize("page_size", [0, 16])
def test_many_sequences_decode_while_some_prefill(device, page_size):
    queries = [1] * 20 + [33, 0, 2, 9] + [1] * 20
    step = Step(queries, [*range(44)], size=16, page_size=page_size, options={"causal": True})
    step.check(device, torch.bfloat16)


@pytest.mark.parametrize("queries", [[1, 1], [1, 300]])
def test_long_caches_of_8_bits(device, queries):
    step = Step(queries, [7000, 2500], stored=torch.int8, page_size=64)
    step.check(device, torch.bfloat16, num_splits=1)


@pytest.mark.parametrize("stored", BYTES, ids=dtype_id)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=dtype_id)
@pytest.mark.parametrize("size", [48, 96, 128, 176, 256])
@pytest.mark.parametrize(("page_size", "left"), [(0, -1), (16, -1), (16, 333)])
def test_prefills_from_8_bits(real_gpu, stored, dtype, size, page_size, left):
    options = {"causal": True, "window_size": (left, 0)}
    step = Step(
        [600, 1, 130], [900, 2000, 0], (8, 2), size, stored, True, page_size, options=options
    )
    step.check(real_gpu, dtype)


def test_an_idle_slot_may_hold_anything(device):
    clean = OF_BYTES.arguments(device, torch.bfloat16)
    dirty = copied(clean)
    dirty["cache_seqlens"][2], dirty["block_table"][2] = -7, 2**30
    dirty["k_descale"][2] = dirty["v_descale"][2] = torch.nan
    assert torch.equal(flash_attn_with_kvcache(**dirty), flash_attn_with_kvcache(**clean))
    torch.testing.assert_close(bits(dirty), bits(clean), **EXACTLY)


@pytest.mark.parametrize(
    ("name", "place", "value"),
    [
        ("cache_seqlens", 1, 140),  # there is room for some of its 40 tokens
        ("cache_seqlens", 1, -1),
        ("block_table", (1, 2), -1),
        ("cu_seqlens_q", 2, 1),
        ("cu_seqlens_q", 4, 99),
    ],
)
def test_a_bad_index_raises_or_gives_nan(device, name, place, value):
    arguments = MIXED.arguments(device, torch.bfloat16)
    arguments[name][place] = value
    before = copied(arguments)
    if is_gpu(device):
        assert flash_attn_with_kvcache(**arguments)[2:42].isnan().all()
    else:
        with pytest.raises(RuntimeError, match=rf"{name}\[.*\] is {value}, but must lie"):
            flash_attn_with_kvcache(**arguments)
        torch.testing.assert_close(bits(arguments), bits(before), **EXACTLY)


@pytest.mark.parametrize("appends", [False, True])
@pytest.mark.parametrize("layout", [*LAYOUTS, "q"])
def test_out_is_written_in_place(device, layout, appends):
    arguments = Step(**vars(MIXED) | {"appends": appends}).arguments(device, torch.bfloat16)
    expected = flash_attn_with_kvcache(**copied(arguments))
    out = arguments["q"] if layout == "q" else LAYOUTS[layout](torch.ones_like(expected))
    version, of_cache = out._version, arguments["k_cache"]._version
    assert flash_attn_with_kvcache(**arguments, out=out) is out
    assert torch.equal(out, expected)
    assert out._version > version
    assert (arguments["k_cache"]._version > of_cache) == appends


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda a: {"out": a["q"][1:].clone()}, RuntimeError, r"out \[44, 4, 64\] must have the"),
        (lambda a: {"out": a["q"].float()}, RuntimeError, "out is float32 but q is bfloat16"),
        (lambda a: {"out": a["q"][:1].expand(45, 4, 64)}, RuntimeError, "out is an expanded view"),
        (lambda a: {"out": [1]}, TypeError, "out must be a tensor"),
        (lambda a: {"out": a["q"].clone().requires_grad_()}, torchkeel.UnsupportedError, "no_grad"),
        (lambda a: {"k": a["k"][1:]}, RuntimeError, r"k must be \[45, 2, 64\]"),
        (lambda a: {"q": a["q"][None]}, RuntimeError, r"q must be \[tokens, heads"),
        (lambda a: {"cu_seqlens_q": [0, 1]}, TypeError, "cu_seqlens_q must be a tensor"),
        (lambda a: {"cu_seqlens_q": a["cu_seqlens_q"][:0]}, RuntimeError, "cu_seqlens_q is empty"),
        (lambda a: {"cu_seqlens_q": a["cu_seqlens_q"][1:]}, RuntimeError, "cache_seqlens has 4"),
    ],
)
def test_a_refused_step_leaves_the_cache(any_device, change, error, message):
    arguments = MIXED.arguments(any_device, torch.bfloat16)
    before = copied(arguments)
    with pytest.raises(error, match=message):
        flash_attn_with_kvcache(**arguments | change(arguments))
    torch.testing.assert_close(bits(arguments), bits(before), **EXACTLY)


def test_one_length_for_all(any_device):
    arguments = Step([2, 1], [9, 9]).arguments(any_device, torch.float32)
    expected = flash_attn_with_kvcache(**copied(arguments))
    assert torch.equal(flash_attn_with_kvcache(**arguments | {"cache_seqlens": 9}), expected)


@pytest.mark.parametrize("with_out", [False, True])
def test_a_compiled_step(any_device, with_out):
    torch.compiler.reset()
    call = torch.compile(flash_attn_with_kvcache, fullgraph=True, backend="aot_eager")
    out = torch.empty(45, 4, 64, device=any_device, dtype=torch.bfloat16) if with_out else None
    found = OF_BYTES.check(any_device, torch.bfloat16, call, out=out)
    assert out is None or torch.equal(out, found[0])


@pytest.mark.parametrize("name", ["decode", "append", "decode_into", "append_into"])
def test_opcheck(any_device, name):
    a = Step([1, 3], [7, 2], stored=torch.int8).arguments(any_device, torch.float32)
    tensors = a["q"], a["k_cache"], a["v_cache"], *[a["q"].clone()] * name.endswith("into")
    rest = a["cache_seqlens"], None, None, None, None, None, 0.0, -1, 0, 0
    new = (a["k"], a["v"], None, None, False) if "append" in name else ()
    step = a["cu_seqlens_q"], None, a["k_descale"], a["v_descale"]
    op = getattr(torch.ops.torchkeel, f"attention_{name}").default
    assert {*torch.library.opcheck(op, (*tensors, *rest, *new, *step)).values()} == {"SUCCESS"}


def test_flops_are_counted_by_the_real_lengths(any_device):
    with FlopCounterMode(display=False) as counter:
        flash_attn_with_kvcache(**MIXED.arguments(any_device, torch.float32))
    assert counter.get_total_flops() == 4 * 4 * 64 * (71 + 40 * 49 + 131)


def test_a_step_in_a_graph_follows_its_lengths(real_gpu):
    arguments = OF_BYTES.arguments(real_gpu, torch.bfloat16)
    boundary = arguments["cu_seqlens_q"][1]
    replays(real_gpu, partial(flash_attn_with_kvcache, **arguments), lambda: boundary.add_(2))
