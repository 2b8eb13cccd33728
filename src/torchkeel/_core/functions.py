"""The autograd functions that run any Operator, which is their first argument."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


def _save(ctx: Any, operator: Any, inputs: Sequence[Any], results: Any) -> None:
    kept = [*operator.keep(operator.named(inputs), results)]
    places = [i for i, value in enumerate(kept) if value is not None and isinstance(value, Tensor)]
    tensors = [kept[i] for i in places]
    for i in places:
        kept[i] = None
    ctx.operator, ctx.others, ctx.places = operator, kept, places
    ctx.save_for_backward(*tensors)
    if operator.has_jvp:
        ctx.save_for_forward(*tensors)
    ctx.set_materialize_grads(False)


def _kept(ctx: Any) -> list[Any]:
    kept = [*ctx.others]
    for i, tensor in zip(ctx.places, ctx.saved_tensors, strict=True):
        kept[i] = tensor
    return kept


class Eager(torch.autograd.Function):
    """Both modes of autograd, at less than half the overhead of the form that torch.func needs."""

    @staticmethod
    def forward(ctx: Any, operator: Any, *inputs: Any) -> Any:
        results = operator.kernel(*inputs)
        _save(ctx, operator, inputs, results)
        return results

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        arguments, found = ctx.operator.arguments, {}
        if any(grad is not None for grad in grads):
            needed = arguments(*ctx.needs_input_grad[1:])
            found = ctx.operator.backward(_kept(ctx), grads, needed)
        return None, *map(found.get, arguments._fields)

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor | None) -> Any:
        kept = _kept(ctx) if ctx.operator.has_jvp else None
        return ctx.operator.jvp(kept, ctx.operator.arguments(*tangents[1:]))


class Transformed(torch.autograd.Function):
    """The form that torch.func needs."""

    @staticmethod
    def forward(operator: Any, *inputs: Any) -> Any:
        return operator.kernel(*inputs)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        _save(ctx, inputs[0], inputs[1:], output)

    backward = staticmethod(Eager.backward)
    jvp = staticmethod(Eager.jvp)

    @staticmethod
    def vmap(info: Any, dims: Any, operator: Any, *inputs: Any) -> Any:
        return operator.vmap(info.batch_size, dims[1:], inputs), 0
