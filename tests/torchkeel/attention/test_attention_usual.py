"""A call that doesn't return its log-sum-exp has an autograd function of its own."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import torchkeel
from attention_cases import starts
from masked_cases import documents

OPTIONS = {
    "plain": lambda device: {},
    "scores": lambda device: {"window": (9, 3), "scale": 0.3, "softcap": 2.0, "dropout": 0.2},
    "packed": lambda device: {
        "cu_seqlens_q": starts([30, 10], device),
        "cu_seqlens_k": starts([15, 25], device),
        "seqused_q": torch.tensor([28, 10], device=device),
        "seqused_k": torch.tensor([15, 20], device=device),
    },
    "pairs": lambda device: {
        "mask": torch.rand(40, 40, device=device) < 0.7,
        "bias": torch.randn(40, 40, device=device),
        "sinks": torch.randn(2, device=device),
    },
    "blocks": lambda device: {
        "mask": torchkeel.block_mask(documents([25, 15], device), 1, 1, 40, 40, device=device)
    },
}


def leaves(device="cpu", batch=(1,)):
    return [torch.randn(*batch, 40, 2, 16, device=device, requires_grad=True) for _ in range(3)]


@pytest.mark.parametrize("name", OPTIONS)
def test_it_gives_the_bits_of_the_other(any_device, name):
    options, inputs = OPTIONS[name](any_device), leaves(any_device, () if name == "packed" else [1])

    def results(with_lse):
        torch.manual_seed(1)
        out = torchkeel.attention(*inputs, **options, deterministic=True, return_lse=with_lse)
        out = out[0] if with_lse else out
        return type(out.grad_fn), (out, *torch.autograd.grad(out, inputs, out))

    (short, found), (general, expected) = results(False), results(True)
    assert short is not general
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


@pytest.mark.parametrize("name", ["bias", "sinks"])
def test_a_further_gradient_is_not_lost(name):
    learnt, inputs = OPTIONS["pairs"]("cpu")[name].requires_grad_(), leaves()
    out = torchkeel.attention(*inputs, **{name: learnt})
    other, _ = torchkeel.attention(*inputs, **{name: learnt}, return_lse=True)
    assert torch.equal(*(torch.autograd.grad(t, learnt, t)[0] for t in (out, other)))


@pytest.mark.parametrize("name", ["packed", "pairs"])
def test_autograd_notices_a_change_to_any_tensor(name):
    options, inputs = OPTIONS[name]("cpu"), leaves(batch=() if name == "packed" else [1])
    for tensor in options.values():
        out = torchkeel.attention(*inputs, **options)
        tensor.copy_(tensor.clone())
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            out.sum().backward()


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:.*torch.jit.trace")
@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="torch 2.16 has no torch.jit.trace")
def test_a_trace_takes_its_mask_for_an_input():
    def ours(q, k, v, mask):
        return torchkeel.attention(q, k, v, mask=mask)

    inputs, (first, second) = leaves(), torch.rand(2, 40, 40) < 0.5
    traced = torch.jit.trace(ours, (*inputs, first), check_trace=False)
    torch.testing.assert_close(traced(*inputs, second), ours(*inputs, second))


@pytest.mark.parametrize(("asked", "switch"), [(False, False), (True, False), (False, True)])
def test_backward_is_told_whether_to_be_deterministic(asked, switch):
    backward, told = torch.ops.torchkeel.attention_backward.default, []
    names = [argument.name for argument in backward._schema.arguments]

    class Watcher(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            if function is backward:
                told.append(dict(zip(names, args, strict=False)).get("deterministic", False))
            return function(*args, **kwargs or {})

    loss = torchkeel.attention(*leaves(), deterministic=asked).sum()
    torch.use_deterministic_algorithms(switch)
    try:
        with Watcher():
            loss.backward()
    finally:
        torch.use_deterministic_algorithms(False)
    assert told == [asked or switch]


@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_a_batch_of_gradients():
    inputs, grads = leaves(), torch.randn(3, 1, 40, 2, 16)
    out = torchkeel.attention(*inputs)

    def gradient(of_out):
        return torch.autograd.grad(out, inputs[0], of_out, retain_graph=True)[0]

    assert torch.equal(torch.func.vmap(gradient)(grads), torch.stack([*map(gradient, grads)]))


def test_compiled_autograd_takes_its_backward():
    inputs = leaves()
    expected = torch.autograd.grad(torchkeel.attention(*inputs, causal=True).square().sum(), inputs)
    loss = torchkeel.attention(*inputs, causal=True).square().sum()
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="aot_eager")):
        loss.backward()
    torch.testing.assert_close([leaf.grad for leaf in inputs], [*expected])
