"""Under each of torch's modes, attention gives the right values or UnsupportedError."""

import contextlib

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from attention_cases import Call, starts
from torchkeel import UnsupportedError, flash_attn
from torchkeel.flash_attn import flash_attn_func, flash_attn_varlen_func, flash_attn_with_kvcache

CALLS = {
    "dense": lambda x: flash_attn_func(x, x, x),
    "decode": lambda x: flash_attn_with_kvcache(x, x, x),
    "append": lambda x: flash_attn_with_kvcache(
        x, *(torch.zeros_like(x).detach() for _ in "kv"), x, x, cache_seqlens=0
    ),
    "paged": lambda x: flash_attn_varlen_func(
        x[0], x, x, *[torch.tensor([0, 3])] * 2, 3, 3, block_table=torch.tensor([[0]])
    ),
}
WITHOUT_GRADIENT = ["decode", "append", "paged"]


def compiled(function, backend="aot_eager", **options):
    torch.compiler.reset()
    return torch.compile(function, backend=backend, **options)


def exported(function, *inputs):
    module = type("Module", (torch.nn.Module,), {"forward": lambda self, x: function(x)})
    return torch.export.export(module(), inputs).module()


@pytest.mark.parametrize("name", WITHOUT_GRADIENT)
@pytest.mark.parametrize("how", ["eager", "compile", "export"])
def test_a_missing_gradient_raises_when_backward_needs_it(name, how):
    def both(x):
        return x + CALLS[name](x), 2 * x

    x = torch.randn(1, 3, 1, 8, requires_grad=True)
    expected = both(x.detach())
    function = both
    if how != "eager":
        function = compiled(both, fullgraph=True) if how == "compile" else exported(both, x)
    torch.testing.assert_close(function(x), expected)
    function(x)[1].sum().backward()
    assert (x.grad == 2).all()
    with pytest.raises(UnsupportedError, match="has no gradient"):
        function(x)[0].sum().backward()


@pytest.mark.parametrize("name", ["softmax_scale", "softcap", "dropout_p"])
def test_an_option_that_needs_a_gradient_is_refused(name):
    q, option = torch.randn(1, 3, 1, 8), torch.tensor(0.5, requires_grad=True)

    def run(value):
        torch.manual_seed(0)
        return flash_attn_func(q, q, q, **{name: value})

    with pytest.raises(UnsupportedError, match=f"{name} gets no gradient"):
        run(option)
    with pytest.raises(UnsupportedError, match=f"{name} gets no gradient"):
        torch.func.jvp(run, (option.detach(),), (torch.ones(()),))
    with torch.no_grad():
        assert torch.equal(run(option), run(0.5))


@pytest.mark.parametrize("budget", [0.0, 0.5, 1.0])
@pytest.mark.parametrize("checkpointed", [False, True])
def test_recomputing_drops_the_same_weights(any_device, budget, checkpointed):
    """With values that make an identity matrix, v's gradient is the sum of the outputs."""

    def layer(q, v):
        return flash_attn_func(q.sin(), q.cos(), v * 1, dropout_p=0.5) * 1

    def model(q, v):
        return checkpoint(layer, q, v, use_reentrant=False) if checkpointed else layer(q, v)

    q = torch.randn(1, 32, 1, 32, device=any_device)
    v = torch.eye(32, device=any_device)[None, :, None].requires_grad_()
    with torch._functorch.config.patch(activation_memory_budget=budget):
        function = compiled(model, "aot_eager_decomp_partition", fullgraph=True)
        out = function(q, v)
        out.sum().backward()
        assert not torch.equal(function(q, v), out)
    torch.testing.assert_close(v.grad[0, :, 0, 0], out.sum((0, 1, 2)))


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize("compiles", [False, True])
def test_forward_mode_is_refused(name, compiles):
    def tangent(x):
        return torch.func.jvp(CALLS[name], (x,), (x,))

    with pytest.raises(UnsupportedError, match="no forward-mode derivative"):
        compiled(tangent, disable=not compiles)(torch.ones(1, 3, 1, 8))


def test_an_exported_program_does_not_drop_a_tangent():
    x = torch.ones(1, 3, 1, 8)
    program = exported(CALLS["dense"], x)
    with forward_ad.dual_level(), pytest.raises(UnsupportedError, match="no forward-mode"):
        program(forward_ad.make_dual(x, x))


@pytest.mark.parametrize("name", CALLS)
def test_functionalize(name):
    x = torch.randn(1, 3, 1, 8)
    with pytest.raises(UnsupportedError) if name == "append" else contextlib.nullcontext():
        assert torch.equal(torch.func.functionalize(CALLS[name])(x), CALLS[name](x))


@pytest.mark.parametrize("name", CALLS)
def test_vmap(name):
    x = torch.randn(2, 1, 3, 1, 8)
    with pytest.raises(UnsupportedError) if name == "append" else contextlib.nullcontext():
        found = torch.func.vmap(CALLS[name])(x)
        torch.testing.assert_close(found, torch.stack([*map(CALLS[name], x)]))


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("layout", [torch.jagged, torch.strided], ids=str)
@pytest.mark.parametrize("gradient", [False, True])
def test_nested_tensors_are_refused(any_device, layout, gradient):
    parts = [torch.ones(n, 3, 8, device=any_device) for n in (2, 5)]
    x = torch.nested.nested_tensor(parts, layout=layout, requires_grad=gradient)
    for call in (
        CALLS["dense"],
        CALLS["decode"],
        lambda x: flash_attn_with_kvcache(x, x, x, cache_seqlens=1),
        flash_attn.flash_attn_qkvpacked_func,
    ):
        with pytest.raises(UnsupportedError, match="found a nested one"):
            call(x)


def test_flops_are_counted_as_torch_counts_its_own():
    def count(step):
        with FlopCounterMode(display=False) as counter:
            step()
        return counter.get_total_flops()

    q, k, v = Call([5, 5], [7, 7], 4, 2, 8).inputs("cpu", torch.float32)
    product = 2 * (2 * 5 * 7) * 4 * 8
    assert count(lambda: flash_attn_func(q, k, v)) == 2 * product
    assert count(lambda: flash_attn_with_kvcache(q, k, v)) == 2 * product
    assert count(lambda: flash_attn_with_kvcache(q, k, v, cache_seqlens=1)) == 2 * product // 7
    flat = [t.flatten(0, 1) for t in (q, k, v)]
    ends = starts([1, 9], "cpu"), starts([10, 4], "cpu")
    assert count(lambda: flash_attn_varlen_func(*flat, *ends, 0, 0)) == 4 * (10 + 36) * 4 * 8
    assert count(lambda: flash_attn_func(q.requires_grad_(), k, v).sum().backward()) == 7 * product
