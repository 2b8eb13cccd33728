"""A gradient that doesn't exist raises when it is asked for, and is never left out in silence.

A compiler traces backward before anyone asks, so there the refusal is an operator of its own.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from . import library
from .native import UnsupportedError


def gradients(why: str, grads: Sequence[Tensor | None], likes: Sequence[Any]) -> list[Any]:
    """Raises, now or when the traced code runs. `likes` are what `describe` gave."""
    given = [grad for grad in grads if grad is not None]
    if all(type(grad) is Tensor for grad in given):
        raise UnsupportedError(why)
    zero = _REFUSE(given, why)
    return [like and zero.to(like[1]).expand(like[0]) for like in likes]


def describe(values: Sequence[Any]) -> list[Any]:
    return [(v.shape, v.dtype) if getattr(v, "requires_grad", False) else None for v in values]


def attach(why: str, results: Sequence[Tensor], sources: list[Tensor]) -> tuple[Tensor, ...]:
    """For a graph: `results`, which refuse to pass a gradient on to `sources`."""
    return tuple(_ATTACH(result, sources, why) for result in results)


class _Attached(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, why: str, result: Tensor, *sources: Tensor) -> Tensor:
        ctx.why, ctx.likes = why, describe(sources)
        return result.clone()

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *gradients(ctx.why, grads, ctx.likes)


def _zero(grads: list[Tensor], why: str) -> Tensor:
    return grads[0].new_zeros(())


def _refuse(grads: list[Tensor], why: str) -> Tensor:
    # A compiled backward gets zeros for the outputs that the loss doesn't use.
    if any(grad.any() for grad in grads):
        raise UnsupportedError(why)
    return _zero(grads, why)


def _attach(result: Tensor, sources: list[Tensor], why: str) -> Any:
    return _Attached.apply(why, result, *sources)  # type: ignore[no-untyped-call]


def _register(into: Any) -> None:
    # Saved programs hold this one. It decomposes, so that AOTInductor's output needs no Python.
    into.define("no_gradient(Tensor result, Tensor[] sources, str why) -> Tensor")
    into.impl("no_gradient", _attach, "CompositeImplicitAutograd")
    schema = "refuse_gradient(Tensor[] grads, str why) -> Tensor"
    into.define(schema, tags=[torch.Tag.cudagraph_unsafe])
    into.impl("refuse_gradient", _refuse, "CompositeExplicitAutograd")
    torch.library.register_fake("torchkeel::refuse_gradient", _zero, lib=into)


library.register_once("refusal", _register)
_ATTACH, _REFUSE = library.operator("no_gradient"), library.operator("refuse_gradient")
