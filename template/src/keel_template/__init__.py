"""A fused SwiGLU. The stable ABI has no autograd and no fake tensors, so they are here."""

from pathlib import Path

import torch

from . import _loader  # The build adds this module.
from ._version import __version__

__all__ = ["__version__", "swiglu"]

_PACKAGE = _loader.Package(__name__, __version__, Path(__file__).parent)
_BACKENDS = _PACKAGE.load(["cpu", "cuda"])
if _BACKENDS["cpu"].reason:
    raise ImportError(_BACKENDS["cpu"].refusal())


def swiglu(gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
    """`silu(gate) * up`, in one pass, for floating-point tensors of one shape, dtype and device.

    Raises:
        RuntimeError: the tensors differ, or their device's backend is not in use.
    """
    if gate.is_cuda and _BACKENDS["cuda"].reason:
        raise _loader.UnsupportedError(_BACKENDS["cuda"].refusal())
    return torch.ops.keel_template.swiglu(gate, up)


def _fake(gate, up):
    return gate.new_empty(gate.shape)


def _save(ctx, inputs, output):
    ctx.save_for_backward(*inputs)


def _backward(ctx, grad):
    gate, up = ctx.saved_tensors
    sigmoid = gate.sigmoid()
    return grad * up * sigmoid * (1 + gate * (1 - sigmoid)), swiglu(gate, grad)


def _register():
    name = "keel_template::swiglu"
    torch.library.register_fake(name, _fake)
    torch.library.register_autograd(name, _backward, setup_context=_save)


_PACKAGE.once("swiglu", _register)
