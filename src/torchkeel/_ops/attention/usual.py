"""The usual call in training: eager, with gradients for q, k and v alone, and no log-sum-exp.

Such a call may wait for the host, and the autograd function that serves every operator and mode
takes twice as long over its forward and backward as their native code does.
"""

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from ..._core import modes
from .operators import TRAINING, Extras, gradients

# Of Extras. The tensors after them go with 8 bits, which have no gradient.
_TENSORS = Extras._fields.index("top_left")


def suits(q: Tensor, k: Tensor, v: Tensor, tensors: tuple[Any, ...], more: tuple[Any, ...]) -> bool:
    """Autograd and torch.jit.trace don't see the call's remaining `tensors`, or those in `more`."""
    return (
        not is_compiling()
        and type(q) is type(k) is type(v) is Tensor
        and modes.needs_gradient((q, k, v))
        and not modes.needs_gradient((*tensors, *more))
        and not (modes.is_transformed() or modes.is_tracing())
        and k.itemsize > 1
    )


class Attention(torch.autograd.Function):
    """Takes the operator's arguments after v in three runs: tensors, numbers and Extras."""

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, runs: tuple[Any, Any, Any]) -> Any:
        tensors, numbers, more = runs
        results = TRAINING.kernel(q, k, v, *tensors, *numbers, *more)
        ctx.save_for_backward(*results, q, k, v, *tensors, *more[:_TENSORS])
        ctx.others = 6 + len(tensors), numbers, more[_TENSORS:]
        ctx.set_materialize_grads(False)
        return results[0]

    @staticmethod
    def backward(ctx: Any, of_out: Tensor | None) -> tuple[Tensor | None, ...]:
        if of_out is None:
            return None, None, None, None
        saved, (cut, numbers, flags) = ctx.saved_tensors, ctx.others
        call = *saved[3:cut], *numbers, *saved[cut:], *flags
        return *gradients(of_out, None, saved[:3], call, False)[:3], None
