"""Queries, keys and values of 8 bits: each code, saturation, scales, and what is refused."""

import pytest
import torch

import torchkeel
from attention_cases import define, over_cache
from bounds import assert_matches, expect
from byte_cases import BYTES, FP8, Step, quantised, scales
from tensors import dtype_id
from torchkeel import attention
from torchkeel.flash_attn import flash_attn_func, flash_attn_with_kvcache

each_type = pytest.mark.parametrize("stored", BYTES, ids=dtype_id)
few_and_many = pytest.mark.parametrize("queries", [1, 40])
EXACTLY = {"rtol": 0, "atol": 0, "equal_nan": True}


def codes(stored, device):
    return torch.arange(256, device=device).to(torch.uint8).view(stored)


@each_type
@few_and_many
@pytest.mark.parametrize("size", [64, 4])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=dtype_id)
def test_each_code_is_read_as_torch_reads_it(device, stored, queries, size, dtype):
    # One key, so the output is its value.
    v, one = codes(stored, device).view(-1, 1, 1, size), torch.ones((), device=device)
    q = torch.zeros(len(v), queries, 1, size, device=device, dtype=dtype)
    found = attention(q, q[:, :1].to(stored), v, k_descale=one, v_descale=one)
    torch.testing.assert_close(found, v.to(dtype).expand_as(q), **EXACTLY)


@pytest.mark.parametrize("exponent", [-100, 100])
def test_queries_may_lie_outside_the_range_of_float16(device, exponent):
    q = torch.randn(1, 1, 4, 64, device=device).bfloat16()
    k, v = quantised(torch.randn(2, 1, 150, 2, 64, device=device) * 32, torch.int8)
    scale = torch.tensor(1 / 32, device=device)
    found = attention(q * 2.0**exponent, k, v, k_descale=scale * 2.0**-exponent, v_descale=scale)
    assert_matches([found], over_cache(q, k.to(q) / 32, v.to(q) / 32, [150])[:1])


@each_type
def test_an_append_rounds_as_torch_does_and_saturates(device, stored):
    values = codes(stored, device).float().nan_to_num(0, 0, 0).sort().values
    halfway = (values + values.roll(1)) / 2
    extremes = torch.tensor([torch.inf, -torch.inf, torch.nan, 1e30, -1e30, 6e4, 470, 1e-30])
    parts = values, halfway, halfway * 1.0001, halfway * 0.9999, extremes.to(device)
    new, scale = torch.cat(parts).view(1, -1, 1, 8), torch.tensor(0.25, device=device)
    k_cache, v_cache = (torch.zeros_like(new).to(stored) for _ in "kv")
    flash_attn_with_kvcache(
        *(new[:, :1], k_cache, v_cache, new / 4, new),
        cache_seqlens=0,
        k_descale=scale,
        v_descale=scale * 4,
    )
    for cache in k_cache, v_cache:
        torch.testing.assert_close(cache.float(), quantised(new, stored).float(), **EXACTLY)


@each_type
def test_zeros_with_a_scale_of_zero_stay_zeros(device, stored):
    zeros, scale = torch.zeros(1, 1, 1, 8, device=device), torch.zeros((), device=device)
    caches = zeros.to(stored), zeros.to(stored)
    out = flash_attn_with_kvcache(
        zeros + 1, *caches, zeros, zeros, cache_seqlens=0, k_descale=scale, v_descale=scale
    )
    assert torch.equal(out, zeros)


@few_and_many
@pytest.mark.parametrize("shape", [(), (2,), (3, 1), (3, 2)], ids=str)
def test_any_scales_that_broadcast(device, queries, shape):
    q = torch.randn(3, queries, 4, 64, device=device)
    k, v = quantised(torch.randn(2, 3, 150, 2, 64, device=device) * 40, torch.int8)
    of_k, of_v = (torch.rand(*shape, 2, device=device) / 30).unbind(-1)
    found = flash_attn_with_kvcache(
        q, k, v, k_descale=of_k, v_descale=of_v, return_softmax_lse=True
    )
    k, v = (t * scale.expand(3, 2)[:, None, :, None] for t, scale in ((k, of_k), (v, of_v)))
    assert_matches(found, over_cache(q, k, v, [150] * 3))


@few_and_many
@pytest.mark.parametrize("stored", FP8, ids=dtype_id)
def test_queries_and_new_tokens_of_fp8(device, stored, queries):
    q, k, v = (quantised(torch.randn(2, 90, n, 64, device=device) * 20, stored) for n in (4, 2, 2))
    q, given = q[:, :queries], {f"{name}_descale": scales(2, 2, device=device) for name in "qkv"}
    wide = [
        (t.float().unflatten(2, (2, -1)) * scale[:, None, :, None, None]).flatten(2, 3).bfloat16()
        for t, scale in zip((q, k, v), given.values(), strict=True)
    ]
    expected = over_cache(*wide, [90, 90], causal=True)
    found = attention(q, k, v, causal=True, return_lse=True, **given)
    assert found[0].dtype == torch.bfloat16
    assert_matches(found, expected)

    caches = [torch.zeros_like(t.float()).to(stored) for t in (k, v)]
    found = flash_attn_with_kvcache(
        q, *caches, k, v, cache_seqlens=0, causal=True, return_softmax_lse=True, **given
    )
    assert_matches(found, expected)
    assert torch.equal(caches[0].float(), k.float())


@pytest.mark.parametrize("options", [{}, {"causal": True}, {"softcap": 5.0}], ids=str)
@pytest.mark.parametrize(("length", "size"), [(2100, 128), (300, 128), (130, 96)])
def test_products_in_fp8(real_gpu, options, length, size):
    """Hopper's tensor cores have 14 bits for a sum of FP8, which must not show in the output."""
    stored = quantised(torch.randn(3, 2, length, 8, size, device=real_gpu) * 20, FP8[0])
    given = {f"{name}_descale": scales(2, 8, device=real_gpu) for name in "qkv"}
    wide = (stored.float() * torch.stack([*given.values()])[:, :, None, :, None]).bfloat16()
    out, lse = attention(*stored, return_lse=True, **given, **options)
    of_out, of_lse = over_cache(*wide, [length] * 2, **options)
    assert_matches([out], [of_out])
    largest = wide[0].float().norm(dim=-1).max() * wide[1].float().norm(dim=-1).max() / size**0.5
    assert (lse - of_lse.exact).abs().max() <= 2**-12 * largest


@few_and_many
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=dtype_id)
def test_with_a_mask_a_bias_and_sinks(device, queries, dtype):
    q = torch.randn(1, queries, 4, 72, device=device).to(dtype)
    k, v = quantised(torch.randn(2, 1, 300, 2, 72, device=device) * 20, FP8[0])
    scale, sinks = scales(2, device=device), torch.randn(4, device=device)
    bias = torch.randn(4, queries, 300, device=device)
    options = {"mask": torch.rand_like(bias) < 0.7, "bias": bias, "softcap": 5.0}
    found = attention(q, k, v, sinks=sinks, k_descale=scale, v_descale=scale, **options)

    def exact(*inputs):
        return define(*inputs, sinks=sinks[:, None].expand(4, queries), **options)[:1]

    wide = [(t[0].float() * scale[:, None]).to(dtype) for t in (k, v)]
    assert_matches([found[0]], expect(exact, q[0], *wide))


def arguments_of(device):
    step = Step([1, 1], [5, 9], stored=FP8[0], packed=False)
    return step.arguments(device, torch.bfloat16)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda a: {"k_descale": None}, "k_cache is float8_e4m3fn, so it needs k_descale"),
        (lambda a: {"v_descale": None}, "v_cache is float8_e4m3fn, so it needs v_descale"),
        (lambda a: {"q": a["q"].to(FP8[1])}, "q is float8_e5m2, so it needs q_descale"),
        (lambda a: {"q_descale": a["k_descale"]}, "q_descale is for .* but q is bfloat16"),
        (lambda a: {"k_descale": a["k_descale"].half()}, "k_descale must be float32"),
        (lambda a: {"v_descale": a["v_descale"].flatten()}, r"v_descale has shape \[4\].*\[2, 2\]"),
        (lambda a: {"v_descale": a["v_descale"][None]}, r"v_descale has shape \[1, 2, 2\]"),
        (lambda a: {"k_descale": 0.5}, "k_descale must be a tensor"),
        (lambda a: {"v_cache": a["v_cache"].to(FP8[1])}, "v_cache is float8_e5m2 but k_cache is"),
        (lambda a: {"k": a["k"].to(FP8[1])}, "k is float8_e5m2 but q is bfloat16"),
        (lambda a: {"k": a["k"].to(FP8[0])}, "v is bfloat16 but k is float8_e4m3fn"),
        (lambda a: {n: a[n].double() for n in "qkv"}, "takes no q of float64"),
        (
            lambda a: {n: a[n].bfloat16() for n in ("k_cache", "v_cache")},
            "k_descale is for .* but k_cache is bfloat16",
        ),
    ],
)
def test_what_is_wrong_is_named(any_device, change, message):
    arguments = arguments_of(any_device)
    before = arguments["k_cache"].float()
    with pytest.raises((RuntimeError, TypeError), match=message):
        flash_attn_with_kvcache(**arguments | change(arguments))
    torch.testing.assert_close(arguments["k_cache"].float(), before, **EXACTLY)


def test_a_function_without_scales_says_what_it_lacks(any_device):
    a = arguments_of(any_device)
    with pytest.raises(RuntimeError, match="so it needs k_descale"):
        flash_attn_func(a["q"], a["k_cache"], a["v_cache"])


@pytest.mark.parametrize("compiles", [False, True])
@pytest.mark.parametrize("name", ["q", "k_descale"])
def test_there_is_no_gradient(any_device, name, compiles):
    a = arguments_of(any_device)
    a[name].requires_grad_()
    torch.compiler.reset()
    call = torch.compile(attention, fullgraph=True, backend="aot_eager") if compiles else attention
    k, v = (a[cache][:, :5] for cache in ("k_cache", "v_cache"))
    out = call(a["q"], k, v, k_descale=a["k_descale"], v_descale=a["v_descale"])
    with pytest.raises(torchkeel.UnsupportedError, match="of 8 bits has no gradient"):
        out.sum().backward()


def test_autocast_leaves_8_bits_and_their_scales(any_device):
    a = arguments_of(any_device)
    a["k_descale"] *= 1.001
    given = {name: a[name] for name in ("k_descale", "v_descale")}
    expected = flash_attn_with_kvcache(**a)
    with torch.autocast(any_device, torch.bfloat16):
        assert torch.equal(
            flash_attn_with_kvcache(**a | {n: a[n].float() for n in "qkv"}), expected
        )
        caches, used = (a["k_cache"], a["v_cache"]), a["cache_seqlens"] + 1
        assert torch.equal(attention(a["q"].float(), *caches, seqused_k=used, **given), expected)
