"""Joins a linear-algebra operator to autograd, torch.func and torch.compile."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from .. import _dispatch, _native, _transforms

Pair = tuple[Tensor, Tensor]
_Kernel = Callable[..., Pair]

# The operators' argument `check`: whether a failed item raises, and under which function's name.
UNCHECKED, CHECKED, CHECKED_EX = range(3)


def _translate(error: RuntimeError) -> RuntimeError:
    kind, _, message = str(error).partition(": ")
    if kind == "linalg failed":
        failure: RuntimeError = torch.linalg.LinAlgError(message)  # type: ignore[attr-defined]
        return failure
    return _native.translate(error)


class Operator:
    """An operator that takes batches of matrices and then one option, and gives two tensors.

    A subclass defines its shapes and derivatives. The latter are given what `keep` chose.
    """

    def __init__(self, name: str) -> None:
        self.name = name
        self.op: Callable[..., Pair] = _dispatch.operator(name)
        self.kernel: Callable[..., Pair] = _dispatch.kernel(name, _translate, self._in_graph)
        _dispatch.register_once(name, self._register)
        self.checked_op: Callable[..., Pair] = _dispatch.operator(f"{name}_checked")

    def fake(self, *inputs: Any) -> Pair:
        raise NotImplementedError

    def keep(self, inputs: tuple[Any, ...], outputs: Pair) -> tuple[Tensor, ...]:
        raise NotImplementedError

    def backward(self, kept: Any, grads: Any, needed: Any) -> tuple[Tensor | None, ...]:
        """The gradient of each matrix argument."""
        raise NotImplementedError

    def jvp(self, kept: Any, tangents: Any) -> tuple[Tensor, Tensor | None]:
        raise NotImplementedError

    def checks(self, option: int) -> bool:
        return option != UNCHECKED

    def call(self, *inputs: Any) -> Pair:
        if is_compiling() or _dispatch.is_transformed():
            return self._in_graph(*inputs)
        if torch.is_grad_enabled() and (inputs[0].requires_grad or inputs[-2].requires_grad):
            return self._record(_Eager, self.kernel, *inputs)
        return self.kernel(*inputs)

    def _record(self, function: Any, kernel: _Kernel, *inputs: Any) -> Pair:
        outputs: Pair = function.apply(self, kernel, *inputs)
        return outputs

    def _differentiable(self, kernel: _Kernel, *inputs: Any) -> Pair:
        return self._record(_Transformed if _dispatch.is_transformed() else _Eager, kernel, *inputs)

    def _in_graph(self, *inputs: Any) -> Pair:
        return (self.checked_op if self.checks(inputs[-1]) else self.op)(*inputs)

    def vmap(self, info: Any, in_dims: Any, *inputs: Any) -> tuple[Pair, tuple[int, int]]:
        batched = [
            tensor.expand(info.batch_size, *tensor.shape) if dim is None else tensor.movedim(dim, 0)
            for tensor, dim in zip(inputs[:-1], in_dims, strict=False)
        ]
        return self.call(*batched, inputs[-1]), (0, 0)

    def save(self, ctx: Any, inputs: tuple[Any, ...], output: Pair) -> None:
        kept = self.keep(inputs, output)
        ctx.save_for_backward(*kept)
        ctx.save_for_forward(*kept)
        ctx.set_materialize_grads(False)

    def gradients(self, ctx: Any, grads: Any, needed: Any) -> tuple[Tensor | None, ...]:
        if all(grad is None for grad in grads):
            return (None,) * len(needed)
        kept = ctx.saved_tensors
        with _full_precision(kept[0]):
            return *self.backward(kept, grads, needed), None

    def _register(self, library: Any) -> None:
        # A compiled graph calls its operators itself. The `_checked` twin gives it LinAlgError,
        # and keeps a call that waits for the GPU out of its CUDA graphs.
        twin = f"{self.name}_checked"
        schema = str(self.op._schema)  # type: ignore[attr-defined]
        library.define(twin + schema[schema.index("(") :], tags=[torch.Tag.cudagraph_unsafe])
        library.impl(twin, self.kernel, "CompositeExplicitAutograd")
        _dispatch.register_fallback(library, self.name)

        for name in (self.name, twin):
            _dispatch.register_fake(library, name, self.fake)
            kernel = _dispatch.kernel(name, _translate)
            _transforms.register(library, name, partial(self._differentiable, kernel))


def _full_precision(like: Tensor) -> torch.autocast:
    """Keeps autocast away from the matrix products of a derivative."""
    return torch.autocast(_dispatch.device_type(like), enabled=False)


class _Eager(torch.autograd.Function):
    """Both modes of autograd, at less than half the overhead of the form that torch.func needs."""

    @staticmethod
    def forward(ctx: Any, op: Operator, kernel: _Kernel, *inputs: Any) -> Pair:
        outputs = kernel(*inputs)
        ctx.op = op
        op.save(ctx, inputs, outputs)
        return outputs

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, None, *ctx.op.gradients(ctx, grads, ctx.needs_input_grad[2:])

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor | None) -> Any:
        kept = ctx.saved_tensors
        with _full_precision(kept[0]):
            return ctx.op.jvp(kept, tangents[2:-1])


class _Transformed(torch.autograd.Function):
    """The form that torch.func needs."""

    @staticmethod
    def forward(op: Operator, kernel: _Kernel, *inputs: Any) -> Pair:
        return kernel(*inputs)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Pair) -> None:
        ctx.op = inputs[0]
        ctx.op.save(ctx, inputs[2:], output)

    backward = staticmethod(_Eager.backward)
    jvp = staticmethod(_Eager.jvp)

    @staticmethod
    def vmap(info: Any, in_dims: Any, op: Operator, kernel: _Kernel, *inputs: Any) -> Any:
        return op.vmap(info, in_dims[2:], *inputs)
