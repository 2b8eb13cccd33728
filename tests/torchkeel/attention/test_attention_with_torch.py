"""Attention under torch.compile, autocast, torch.func, CUDA graphs, streams and threads."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from attention_cases import Call, paginate, starts, with_gradients
from streams import delayed_side_stream, replays
from tensors import dtype_id
from torchkeel._ops.attention.operators import Extras
from torchkeel.flash_attn import flash_attn_func, flash_attn_varlen_func, flash_attn_with_kvcache

two_dtypes = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=dtype_id)
SCORING = None, 0.0, -1, 0


def compiled(function):
    torch.compiler.reset()
    return torch.compile(function, fullgraph=True, dynamic=True, backend="aot_eager")


@pytest.mark.parametrize("name", ["forward", "training", "backward", "decode", "append"])
def test_opcheck(any_device, name):
    q, k, v = Call([3, 3], [9, 9], size=8).inputs(any_device, torch.float32)
    slopes, lengths = torch.rand(4, device=any_device), torch.tensor([2, 5], device=any_device)
    layout = None, None, None, slopes, lengths[0], 0.2, *SCORING
    out, lse, softmax = torch.ops.torchkeel.attention_training(q, k, v, *layout)
    cache = q, k, v, lengths, None, None, None, slopes, *SCORING, 0
    angles = torch.rand(9, 2, device=any_device)
    arguments = {
        "forward": (*(t.clone().requires_grad_() for t in (q, k, v)), *layout),
        "training": (*(t.clone().requires_grad_() for t in (q, k, v)), *layout),
        "backward": (out, lse, out, lse, softmax, q, k, v, *layout),
        "decode": cache,
        "append": (*cache, k[:, :3] + 1, v[:, :3] + 1, angles.cos(), angles.sin(), True),
    }[name]
    op = getattr(torch.ops.torchkeel, f"attention_{name}").default
    assert set(torch.library.opcheck(op, arguments).values()) == {"SUCCESS"}


def test_one_graph_serves_changing_lengths(any_device):
    def both(q, k, v, ends):
        dense = flash_attn_func(q[None], k[None], v[None], causal=True, softcap=5.0)
        out, lse, _ = flash_attn_varlen_func(
            q, k, v, ends, ends, len(q), len(k), window_size=(7, 2), return_attn_probs=True
        )
        return dense, out, lse

    fast = compiled(both)
    for stance, lengths in [("default", [9, 0, 11, 2]), ("fail_on_recompile", [5, 8, 1, 30, 2])]:
        inputs = Call(lengths, lengths, size=12, spare=(0, 0)).inputs(any_device, torch.bfloat16)
        ends = starts(lengths, any_device)
        with torch.compiler.set_stance(stance):
            found, expected = (
                with_gradients(lambda *t, f=f, e=ends: f(*t, e), inputs) for f in (fast, both)
            )
        torch.testing.assert_close(found, expected)


def test_dropout_compiles(any_device):
    inputs = Call([9], [9]).inputs(any_device, torch.float32)

    def results(function):
        torch.manual_seed(3)
        return with_gradients(lambda *t: (function(*t, dropout_p=0.5),), inputs)

    torch.testing.assert_close(results(compiled(flash_attn_func)), results(flash_attn_func))


def test_a_compiled_append_then_a_read(any_device):
    def step(q, new, k, v, length):
        out = flash_attn_with_kvcache(q, k, v, new, new, cache_seqlens=length, causal=True)
        return out, flash_attn_with_kvcache(q, k, v, cache_seqlens=length + new.shape[1]), k.sum(1)

    fast = compiled(step)
    caches = [torch.zeros(2, 3, 40, 2, 16, device=any_device) for _ in range(2)]
    for stance, length, tokens in [("default", 7, 5), ("fail_on_recompile", 12, 9)]:
        q, new = (torch.randn(3, tokens, heads, 16, device=any_device) for heads in (4, 2))
        with torch.compiler.set_stance(stance):
            found = fast(q, new, *caches[0], length)
        torch.testing.assert_close(
            (found, caches[0]), (step(q, new, *caches[1], length), caches[1])
        )


def test_autograd_notices_an_append():
    cache, weight = torch.ones(1, 4, 1, 8), torch.ones(8, requires_grad=True)
    product = (cache * weight).sum()
    new = torch.zeros(1, 1, 1, 8)
    flash_attn_with_kvcache(new, cache, cache, new, new, cache_seqlens=0)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.backward()


def test_inference_mode():
    with torch.inference_mode():
        new, cache = torch.ones(1, 1, 1, 8), torch.zeros(1, 4, 1, 8)
        assert torch.equal(
            flash_attn_with_kvcache(new, cache, cache, new, new, cache_seqlens=0), new
        )


def test_the_meta_device_gives_shapes():
    call = Call([3, 4], [5, 6], spare=(0, 0))
    found, expected = (call.ours(*call.inputs(device, torch.float16)) for device in ("meta", "cpu"))
    assert [(t.shape, t.dtype) for t in found] == [(t.shape, t.dtype) for t in expected]


def test_autocast(any_device):
    q, k, v = Call([9], [9]).inputs(any_device, torch.float32)
    k, slopes = k.bfloat16(), torch.rand(4, device=any_device)
    expected = flash_attn_func(q.bfloat16(), k, v.bfloat16(), alibi_slopes=slopes)
    with torch.autocast(any_device, torch.bfloat16):
        for function in (flash_attn_func, compiled(flash_attn_func)):
            out = function(q.requires_grad_(), k, v, alibi_slopes=slopes)
            torch.testing.assert_close(out, expected, rtol=0, atol=0)
        assert torch.autograd.grad(out.sum(), q)[0].dtype == torch.float32
        cached = flash_attn_with_kvcache(q, k, v.bfloat16(), v, v, cache_seqlens=0)
    assert cached.dtype == torch.bfloat16
    assert torch.equal(k, v.bfloat16())


def test_checkpointing_redraws_the_same_dropout(any_device):
    inputs = Call([20], [20]).inputs(any_device, torch.float32)

    def results(function):
        torch.manual_seed(3)
        return with_gradients(lambda *t: (function(*t, 0.5),), inputs)

    found = results(lambda *arguments: checkpoint(flash_attn_func, *arguments, use_reentrant=False))
    torch.testing.assert_close(found, results(flash_attn_func), rtol=0, atol=0)


def test_per_sample_gradients():
    q, k, v = Call([5] * 3, [7] * 3, size=8).inputs("cpu", torch.float64)

    def loss(q, k, v):
        return flash_attn_func(q[None], k[None], v[None], causal=True).square().sum()

    found = torch.func.vmap(torch.func.grad(loss))(q, k, v)
    out = flash_attn_func(q.requires_grad_(), k, v, causal=True)
    torch.testing.assert_close(found, *torch.autograd.grad(out.square().sum(), q))


@two_dtypes
def test_cuda_graph_replays_training_with_new_lengths(real_gpu, dtype):
    inputs = Call([4000], [4000], 8, spare=(0, 0)).inputs(real_gpu, dtype)
    leaves, ends = [t.requires_grad_() for t in inputs], starts([500] * 8, real_gpu)

    def step():
        out = flash_attn_varlen_func(
            *leaves, ends, ends, 500, 500, 0.1, causal=True, deterministic=True
        )
        return out.detach(), *torch.autograd.grad(out, leaves, out.detach())

    replays(real_gpu, step, lambda: ends.copy_(torch.randint_like(ends, 4000).sort().values))


@two_dtypes
def test_cuda_graph_replays_decoding_with_new_lengths_and_tables(real_gpu, dtype):
    q, k, v = Call([1] * 4, [800] * 4).inputs(real_gpu, dtype)
    *paged, table = paginate((k, v), [800] * 4, 16, 0.0)
    lengths, angles = torch.full((4,), 5, device=real_gpu), torch.rand(800, 16, device=real_gpu)

    def change():
        lengths.random_(799)
        table.copy_(table.roll(3))

    replays(
        real_gpu,
        lambda: flash_attn_with_kvcache(
            q, *paged, k[:, :1], v[:, :1], angles, angles, lengths, block_table=table
        ),
        change,
    )


@two_dtypes
@pytest.mark.parametrize("queries", [1, 3000])
def test_a_side_stream_behind_a_delay(real_gpu, dtype, queries):
    q, k, v = Call([queries], [2000], 8).inputs(real_gpu, dtype)

    def step(q):
        out = flash_attn_func(q.requires_grad_(), k, v, deterministic=True)
        return out, *torch.autograd.grad(out, q, out)

    expected, late = step(q), torch.zeros_like(q)
    with delayed_side_stream(real_gpu):
        found = step(late.copy_(q.detach()))
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def test_calls_from_many_new_threads(device):
    inputs = Call([100], [130]).inputs(device, torch.bfloat16)
    expected = flash_attn_func(*inputs)
    with ThreadPoolExecutor(8) as pool:
        assert all(
            torch.equal(out, expected)
            for out in pool.map(lambda _: flash_attn_func(*inputs), range(32))
        )


def test_the_extras_are_the_operators_last_arguments():
    extras = Extras._field_defaults
    schema = torch.ops.torchkeel.attention_forward.default._schema.arguments[-len(extras) :]
    assert [(argument.name, argument.default_value) for argument in schema] == [*extras.items()]
