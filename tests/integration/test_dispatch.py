"""The shortcut below autograd, which every family of ops takes when it needs no gradient."""

from types import SimpleNamespace

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

import torchkeel
from torchkeel._core.modes import autocasts
from torchkeel._ops.grouped.operators import MM
from torchkeel._ops.linalg.operators import CHOLESKY

X, OFFS = torch.eye(4), torch.tensor([4])
Q = X.view(1, 4, 1, 4)
CALLS = {
    "grouped_mm": lambda: torchkeel.grouped_mm(X, X[None], offs=OFFS),
    "attention_forward": lambda: torchkeel.flash_attn.flash_attn_func(Q, Q, Q),
    "attention_forward, as SDPA": lambda: torchkeel.scaled_dot_product_attention(Q, Q, Q),
    "attention_decode": lambda: torchkeel.flash_attn.flash_attn_with_kvcache(Q, Q, Q),
    "linalg_cholesky": lambda: torchkeel.linalg.cholesky(X),
}


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize(
    ("mode", "method"),
    [(TorchFunctionMode, "__torch_function__"), (TorchDispatchMode, "__torch_dispatch__")],
)
def test_a_mode_sees_the_operator(name, mode, method):
    seen = []

    def watch(self, function, types, args=(), kwargs=None):
        seen.append(function)
        return function(*args, **kwargs or {})

    with type("Watcher", (mode,), {method: watch})():
        CALLS[name]()
    assert seen.count(getattr(torch.ops.torchkeel, name.split(",")[0]).default) == 1


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:.*torch.jit.trace")
def test_a_trace_that_was_made_with_no_gradient_has_one():
    def ours(q):
        return torchkeel.scaled_dot_product_attention(q, q, q)

    q = torch.randn(1, 2, 8, 8)
    found, expected = (
        torch.autograd.grad(function(q.requires_grad_()).square().sum(), q)
        for function in (torch.jit.trace(ours, q), ours)
    )
    torch.testing.assert_close(found, expected)


def test_dynamo_may_start_inside_it():
    """As it does when it has given up on the frames around."""
    product, cholesky = (
        torch.compile(op.kernel, fullgraph=True, backend="aot_eager") for op in (MM, CHOLESKY)
    )
    assert torch.equal(product(X, 2 * X[None], OFFS), 2 * X)
    assert torch.equal(cholesky(4 * X, 1)[0], 2 * X)
    with pytest.raises(torch.linalg.LinAlgError, match="not positive-definite"):
        cholesky(-X, 1)


@pytest.mark.parametrize("region", ["cpu", "cuda", "xpu"])
def test_the_shortcut_past_autocast_misses_no_device(region):
    """torch keeps the flag of a device that it doesn't have, so this needs no GPU."""
    tensors = {
        device: SimpleNamespace(is_cuda=device == "cuda", is_xpu=device == "xpu")
        for device in ("cpu", "cuda", "xpu")
    }
    torch.set_autocast_enabled(region, True)
    try:
        assert [device for device, tensor in tensors.items() if autocasts(tensor)] == [region]
    finally:
        torch.set_autocast_enabled(region, False)
