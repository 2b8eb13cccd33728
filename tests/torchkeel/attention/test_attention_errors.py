"""What attention refuses, and that each refusal names its argument and changes nothing."""

import inspect

import pytest
import torch

import torchkeel
from backends import is_gpu
from torchkeel import flash_attn
from torchkeel.flash_attn import flash_attn_func, flash_attn_varlen_func, flash_attn_with_kvcache

Z = torch.zeros


def ints(*values):
    return torch.tensor(values, dtype=torch.int32)


def dense():
    return {"q": Z(2, 5, 4, 8), "k": Z(2, 6, 2, 8), "v": Z(2, 6, 2, 8), "alibi_slopes": Z(4)}


def varlen():
    lengths = {"max_seqlen_q": 3, "max_seqlen_k": 4}
    starts = {"cu_seqlens_q": ints(0, 2, 5), "cu_seqlens_k": ints(0, 4, 6)}
    return {"q": Z(5, 4, 8), "k": Z(6, 2, 8), "v": Z(6, 2, 8), **starts, **lengths}


def prefill():
    return {
        **varlen(),
        "k": Z(3, 2, 2, 8),
        "v": Z(3, 2, 2, 8),
        "block_table": ints([0, 1], [2, -1]),
    }


def cached():
    return {
        "q": Z(2, 1, 4, 8),
        **{name: Z(3, 6, 2, 8) for name in ("k_cache", "v_cache")},
        **{name: torch.ones(2, 1, 2, 8) for name in "kv"},
        **{name: torch.ones(5, 2) for name in ("rotary_cos", "rotary_sin")},
        "cache_seqlens": ints(1, 4),
        "cache_batch_idx": ints(2, 0),
        "cache_leftpad": ints(0, 1),
    }


FUNCTIONS = {
    dense: flash_attn_func,
    varlen: flash_attn_varlen_func,
    prefill: flash_attn_varlen_func,
    cached: flash_attn_with_kvcache,
}

BAD_ARGUMENTS = [
    (dense, {"q": Z(5, 4, 8)}, r"q must be \[batch, length, heads, head size\], found shape \[5"),
    (dense, {"k": Z(2, 6, 2, 8).half()}, "k is float16 but q is float32"),
    (dense, {"q": Z(2, 5, 4, 8).int()}, "q must be float16, .* found int32"),
    (dense, {"v": Z(2, 7, 2, 8)}, r"v \[2, 7, 2, 8\] must have the shape of k"),
    (dense, {"q": Z(2, 5, 4, 16)}, "the same head size"),
    (dense, {"q": Z(3, 5, 4, 8)}, "the same batch size"),
    (dense, {"q": Z(2, 5, 3, 8)}, "q has 3 heads and k has 2"),
    (dense, {name: Z(2, 5, 4, 584) for name in "qkv"}, "the head size is 584"),
    (dense, {"alibi_slopes": Z(2)}, r"alibi_slopes must be float32 of shape \[4\] or \[2, 4\]"),
    (dense, {"alibi_slopes": Z(4).half()}, "alibi_slopes .* found float16"),
    (dense, {"dropout_p": 1.0}, "dropout_p is 1"),
    (dense, {"dropout_p": -0.1}, "dropout_p is -0.1"),
    (dense, {"softmax_scale": torch.nan}, "softmax_scale is .*nan"),
    (dense, {"softmax_scale": 1e39}, "softmax_scale is .*, but must be finite in float32"),
    (dense, {"softcap": torch.inf}, "softcap is inf"),
    (varlen, {"cu_seqlens_q": Z(3)}, "cu_seqlens_q must be int32 or int64"),
    (varlen, {"cu_seqlens_k": ints(0, 6)}, "found 3 and 2"),
    (prefill, {"block_table": ints([0, 1])}, "block_table has 1 rows"),
    (prefill, {"k": Z(6, 2, 8)}, r"k must be \[pages, page size"),
    (cached, {"v": None}, "k and v go together"),
    (cached, {"k": None, "v": None}, "rotary_cos and rotary_sin .* need the new tokens"),
    (cached, {"rotary_sin": None}, "rotary_cos and rotary_sin go together"),
    (cached, {"rotary_sin": Z(5, 1)}, "rotary_sin must have the dtype and shape"),
    (cached, {"rotary_cos": Z(5, 5), "rotary_sin": Z(5, 5)}, "at most 4 columns"),
    (cached, {"cache_seqlens": None}, "k and v need cache_seqlens"),
    (cached, {"cache_seqlens": ints(1)}, "cache_seqlens has 1 elements"),
    (cached, {"k": Z(2, 1, 4, 8)}, r"k must be \[2, new tokens, 2, 8\]"),
    (cached, {"k": Z(2, 7, 2, 8), "v": Z(2, 7, 2, 8)}, "k has 7 tokens"),
    (cached, {"num_splits": 129}, "num_splits is 129"),
    (cached, {"alibi_slopes": Z(3)}, "alibi_slopes must be"),
]

BAD_VALUES = [
    (varlen, {"cu_seqlens_q": ints(0, 3, 2)}, r"cu_seqlens_q\[2\] is 2"),
    (varlen, {"cu_seqlens_k": ints(0, 4, 7)}, r"cu_seqlens_k\[2\] is 7"),
    (prefill, {"cu_seqlens_k": ints(0, 5, 6)}, "sequence 0 5 keys, but block_table has room for 4"),
    (prefill, {"cu_seqlens_k": ints(0, 4, 7)}, r"block_table\[1, 1\] is -1"),
    (cached, {"cache_seqlens": ints(1, 6)}, r"cache_seqlens\[1\] is 6, but must lie from 0 to 5"),
    (cached, {"cache_seqlens": -1}, r"cache_seqlens\[0\] is -1"),
    (cached, {"cache_seqlens": 5}, "rotary_cos needs a row for each new token"),
    (cached, {"cache_batch_idx": ints(0, 3)}, r"cache_batch_idx\[1\] is 3"),
    (cached, {"cache_leftpad": ints(3, 0)}, r"cache_leftpad\[0\] is 3"),
    (cached, {"block_table": ints([3], [1], [2])}, r"block_table\[0, 0\] is 3"),
]


def moved(arguments, device):
    return {
        name: value.to(device) if torch.is_tensor(value) else value
        for name, value in arguments.items()
    }


@pytest.mark.parametrize(("good", "changes", "message"), BAD_ARGUMENTS + BAD_VALUES)
def test_bad_calls(any_device, good, changes, message, monkeypatch):
    if is_gpu(any_device):
        monkeypatch.setenv("TORCHKEEL_CHECK", "1")
    arguments = moved({**good(), **changes}, any_device)
    with pytest.raises(RuntimeError, match=message):
        FUNCTIONS[good](**arguments)
    assert not any(arguments[name].any() for name in arguments if name.endswith("_cache"))
    assert FUNCTIONS[good](**moved(good(), any_device)).isfinite().all()


@pytest.mark.parametrize("good", FUNCTIONS)
def test_an_argument_left_on_the_cpu_is_named(real_gpu, good):
    for name, value in good().items():
        if torch.is_tensor(value):
            with pytest.raises(RuntimeError, match=f"{name} is on cpu"):
                FUNCTIONS[good](**{**moved(good(), real_gpu), name: value})


@pytest.mark.parametrize(
    ("good", "changes", "message"),
    [
        (cached, {"cache_seqlens": 3.5}, "cache_seqlens must be a tensor or an int, found float"),
        (dense, {"k": None}, "k must be a tensor, found NoneType"),
        (dense, {"window_size": 5}, r"window_size must be \(left, right\), found 5"),
        (varlen, {"cu_seqlens_q": [0, 2, 5]}, "cu_seqlens_q must be a tensor, found list"),
    ],
)
def test_wrong_types(good, changes, message):
    with pytest.raises(TypeError, match=message):
        FUNCTIONS[good](**{**good(), **changes})


@pytest.mark.parametrize("name", ["k_cache", "v_cache"])
@pytest.mark.parametrize("compiles", [False, True])
def test_an_expanded_cache_is_not_written_to(any_device, name, compiles):
    def step(arguments):
        expanded = arguments[name][:1].expand(3, -1, -1, -1)
        return flash_attn_with_kvcache(**{**arguments, name: expanded})

    arguments = moved(cached(), any_device)
    torch.compiler.reset()
    with pytest.raises(RuntimeError, match=f"{name} is an expanded view"):
        torch.compile(step, backend="aot_eager", fullgraph=True, disable=not compiles)(arguments)
    assert not arguments["k_cache"].any()
    assert not arguments["v_cache"].any()


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2, torch.int8], ids=str)
@pytest.mark.parametrize("good", FUNCTIONS)
def test_8_bits_without_scales_are_unsupported(any_device, good, dtype):
    arguments = moved(good(), any_device)
    arguments |= {name: arguments[name].to(dtype) for name in arguments if name[0] in "qkv"}
    message = "q must be float16, bfloat16" if dtype == torch.int8 else "needs k_descale"
    with pytest.raises(torchkeel.UnsupportedError, match=message):
        FUNCTIONS[good](**arguments)


def test_a_badly_packed_tensor():
    with pytest.raises(RuntimeError, match=r"qkv must be \[batch, length, 3, heads, head size\]"):
        flash_attn.flash_attn_qkvpacked_func(Z(2, 5, 2, 4, 8))


@pytest.mark.parametrize(
    ("good", "name", "message"),
    [
        (cached, "q", "flash_attn_with_kvcache has no gradient"),
        (prefill, "q", "a paged cache has no gradient"),
        (dense, "alibi_slopes", "alibi_slopes gets no gradient"),
    ],
)
def test_a_gradient_that_does_not_exist_is_refused(good, name, message):
    arguments = good()
    arguments[name].requires_grad_()
    out = FUNCTIONS[good](**arguments)
    with pytest.raises(torchkeel.UnsupportedError, match=message):
        out.sum().backward()


def test_a_second_derivative_is_refused():
    q = torch.randn(1, 3, 1, 8, requires_grad=True)
    (grad,) = torch.autograd.grad(flash_attn_func(q, q, q).sum(), q, create_graph=True)
    with pytest.raises(torchkeel.UnsupportedError, match="no second derivative"):
        grad.sum().backward()


def test_an_impossible_output_size(any_device):
    k = Z(1, 1, 1, 512, device=any_device)
    with pytest.raises(torch.OutOfMemoryError, match="could not allocate"):
        flash_attn_func(k.expand(1, 2**28, 2**12, 512), k, k)
    assert flash_attn_func(k, k, k).shape == k.shape


TRAINING = (
    "dropout_p=0.0, softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0, "
    "alibi_slopes=None, deterministic=False, return_attn_probs=False"
)
LENGTHS = "cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k"
SIGNATURES = {
    "func": f"q, k, v, {TRAINING}",
    "kvpacked_func": f"q, kv, {TRAINING}",
    "qkvpacked_func": f"qkv, {TRAINING}",
    "varlen_func": f"q, k, v, {LENGTHS}, {TRAINING}, block_table=None",
    "varlen_kvpacked_func": f"q, kv, {LENGTHS}, {TRAINING}",
    "varlen_qkvpacked_func": f"qkv, cu_seqlens, max_seqlen, {TRAINING}",
    "with_kvcache": "q, k_cache, v_cache, k=None, v=None, rotary_cos=None, rotary_sin=None, "
    "cache_seqlens=None, cache_batch_idx=None, cache_leftpad=None, block_table=None, "
    "softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0, rotary_interleaved=True, "
    "alibi_slopes=None, num_splits=0, return_softmax_lse=False, "
    # These are ours.
    "cu_seqlens_q=None, q_descale=None, k_descale=None, v_descale=None, out=None",
}


@pytest.mark.parametrize("name", SIGNATURES)
def test_signatures_are_those_of_flash_attn(name):
    parameters = inspect.signature(getattr(flash_attn, f"flash_attn_{name}")).parameters.values()
    assert ", ".join(str(p.replace(annotation=p.empty)) for p in parameters) == SIGNATURES[name]
