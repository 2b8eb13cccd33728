"""Masks, a bias and sinks under opcheck, compile, export, torch.func and CUDA graphs."""

import io

import pytest
import torch
from torch.nn.attention.bias import causal_lower_right
from torch.nn.attention.flex_attention import create_block_mask

from attention_cases import starts, with_gradients
from masked_cases import Masked, documents
from streams import replays
from torchkeel import attention, block_mask
from torchkeel import scaled_dot_product_attention as sdpa


def compiled(function):
    torch.compiler.reset()
    return torch.compile(function, fullgraph=True, dynamic=True, backend="aot_eager")


def inputs_of(length, device, batch=3):
    q, k, v = Masked([length] * batch, [length] * batch, size=8).inputs(device, torch.float32)
    return q, k, v, torch.randn(4, length, length, device=device), torch.randn(4, device=device)


def mask_of(kind, length, device):
    if kind == "dense":
        return torch.rand(length, length, device=device) < 0.7
    make = block_mask if kind == "blocks" else create_block_mask
    return make(documents([7, length - 7], device), None, None, length, length, device=device)


def everything(q, k, v, bias, sinks, mask, used):
    return attention(
        q, k, v, mask=mask, bias=bias, sinks=sinks, seqused_q=used, seqused_k=used, return_lse=True
    )


@pytest.mark.parametrize("name", ["forward", "training", "backward"])
@pytest.mark.parametrize("form", ["dense", "blocks", "heads first", "packed"])
def test_opcheck(any_device, name, form):
    q, k, v, bias, sinks = inputs_of(9, any_device)
    ends, used = None, torch.tensor([9, 2, 5], device=any_device)
    mask = mask_of("dense", 9, any_device), None, None
    if form == "blocks":
        mask, bias = vars(mask_of(form, 9, any_device)).values(), bias[0, 0].clone()
    if form == "packed":
        q, k, v, ends = (
            q.flatten(0, 1),
            k.flatten(0, 1),
            v.flatten(0, 1),
            starts([9] * 3, any_device),
        )
        bias = bias[..., :1].clone()
    q, k, v, bias, sinks = (
        t.clone().requires_grad_(name != "backward") for t in (q, k, v, bias, sinks)
    )
    arguments = q, k, v, ends, ends, None, None, None, 0.0, None, 0.0, -1, 0, *mask, bias, sinks
    arguments += (None, None, True, True) if form == "heads first" else (used, used, False, False)
    if name == "backward":
        out, lse, softmax = torch.ops.torchkeel.attention_training(*arguments)
        arguments = out, lse, out, lse, softmax, *arguments, None, None, None, False, True
    op = getattr(torch.ops.torchkeel, f"attention_{name}").default
    assert set(torch.library.opcheck(op, arguments).values()) == {"SUCCESS"}


@pytest.mark.parametrize("kind", ["dense", "blocks"])
def test_one_graph_serves_changing_lengths(any_device, kind):
    fast = compiled(everything)
    for stance, length in ("default", 270), ("fail_on_recompile", 400):
        inputs, used = (
            inputs_of(length, any_device, 5),
            torch.randint(length, (5,), device=any_device),
        )
        rest = mask_of(kind, length, any_device), used
        with torch.compiler.set_stance(stance):
            found, expected = (
                with_gradients(lambda *t, f=f, r=rest: f(*t, *r), inputs)
                for f in (fast, everything)
            )
        torch.testing.assert_close(found, expected)


@pytest.mark.lengthy
def test_flex_attentions_mask_compiles(any_device):
    inputs, rest = inputs_of(270, any_device), (mask_of("flex", 270, any_device), None)
    torch.compiler.reset()
    fast = torch.compile(everything, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(
        *(with_gradients(lambda *t, f=f: f(*t, *rest), inputs) for f in (fast, everything))
    )


def test_sdpa_compiles(any_device):
    def forms(q, k, bias):
        many = q.unflatten(1, (2, 2))
        return (
            sdpa(q, k, k, bias, enable_gqa=True),
            sdpa(q[0, 0], k[0, 0], k[0, 0], bias > 0, scale=0.3),
            sdpa(many, k[:, :, None], k[:, :, None], is_causal=True),
        )

    fast = compiled(forms)
    for stance, queries, keys in ("default", 9, 20), ("fail_on_recompile", 30, 11):
        shapes = (3, 4, queries, 8), (3, 2, keys, 8), (queries, keys)
        inputs = [torch.randn(shape, device=any_device) for shape in shapes]
        with torch.compiler.set_stance(stance):
            torch.testing.assert_close(with_gradients(fast, inputs), with_gradients(forms, inputs))


def test_causal_lower_right_compiles(any_device):
    q, k = torch.randn(1, 2, 3, 8, device=any_device), torch.randn(1, 2, 9, 8, device=any_device)
    torch.compiler.reset()
    fast, mask = torch.compile(sdpa, fullgraph=True, backend="aot_eager"), causal_lower_right(3, 9)
    torch.testing.assert_close(fast(q, k, k, mask), sdpa(q, k, k, mask))


@pytest.mark.parametrize("kind", ["dense", "blocks"])
@pytest.mark.parametrize("strict", [False, True])
def test_export(any_device, kind, strict):
    class Model(torch.nn.Module):
        def forward(self, *inputs):
            return everything(*inputs)

    def arguments():
        used = torch.randint(150, (3,), device=any_device)
        return *inputs_of(150, any_device), mask_of(kind, 150, any_device), used

    file = io.BytesIO()
    torch.export.save(torch.export.export(Model(), arguments(), strict=strict), file)
    loaded, others = torch.export.load(io.BytesIO(file.getvalue())).module(), arguments()
    torch.testing.assert_close(loaded(*others), everything(*others))


def test_per_sample_gradients_of_a_bias_and_sinks():
    q, k, v, bias, sinks = inputs_of(9, "cpu")
    mask = torch.rand(3, 9, 9) < 0.7

    def loss(learnt, q, k, v, mask):
        return everything(q[None], k[None], v[None], *learnt, mask, None)[0].square().sum()

    found = torch.func.vmap(torch.func.grad(loss), (None, 0, 0, 0, 0))((bias, sinks), q, k, v, mask)
    for i in range(3):
        learnt = bias.requires_grad_(), sinks.requires_grad_()
        expected = torch.autograd.grad(loss(learnt, q[i], k[i], v[i], mask[i]), learnt)
        torch.testing.assert_close([grad[i] for grad in found], [*expected])


def test_autocast_keeps_a_bias_and_sinks_in_float32(any_device):
    q, k, v, bias, sinks = inputs_of(9, any_device)
    with torch.autocast(any_device, torch.bfloat16):
        found = attention(q, k, v, bias=bias, sinks=sinks)
    assert torch.equal(
        found, attention(q.bfloat16(), k.bfloat16(), v.bfloat16(), bias=bias, sinks=sinks)
    )


@pytest.mark.parametrize("kind", ["dense", "blocks"])
def test_cuda_graph_replays_with_new_masks_and_lengths(real_gpu, kind):
    q, k, v, bias, sinks = inputs_of(300, real_gpu)
    leaves = [t.requires_grad_() for t in (q.bfloat16(), k.bfloat16(), v.bfloat16(), bias, sinks)]
    mask, used = mask_of(kind, 300, real_gpu), torch.full((3,), 300, device=real_gpu)

    def step():
        out, _ = everything(*leaves, mask, used)
        return out.detach(), *torch.autograd.grad(out, leaves, out.detach())

    def change():
        used.random_(300)
        if kind == "dense":
            mask.random_(2)

    replays(real_gpu, step, change)
