"""Shapes, gradients and transforms of the grouped ops, each of which is linear in both operands."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from . import _dispatch, _transforms

# Of the output's gradient, both operands and the offsets.
_Gradient = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]


class _Bilinear:
    def __init__(
        self,
        name: str,
        shape: Callable[[Tensor, Tensor, Tensor], tuple[int, ...]],
        gradients: tuple[_Gradient, _Gradient],
    ) -> None:
        self.name, self.shape, self.gradients = name, shape, gradients
        self.op: Callable[[Tensor, Tensor, Tensor], Tensor] = _dispatch.operator(name)
        self.kernel: Callable[[Tensor, Tensor, Tensor], Tensor] = _dispatch.kernel(name)
        _dispatch.register_once(name, self._register)

    def __call__(self, left: Tensor, right: Tensor, offs: Tensor) -> Tensor:
        if is_compiling():
            return self.op(left, right, offs)
        if not (
            isinstance(left, Tensor) and isinstance(right, Tensor) and isinstance(offs, Tensor)
        ):
            return self._call_with_other_types(left, right, offs)
        if _dispatch.is_transformed():
            return self.op(left, right, offs)
        if (left.requires_grad or right.requires_grad) and torch.is_grad_enabled():
            return self._record(_Eager, left, right, offs)
        return self.kernel(left, right, offs)

    def _differentiable(self, left: Tensor, right: Tensor, offs: Tensor) -> Tensor:
        return self._record(
            _Transformed if _dispatch.is_transformed() else _Eager, left, right, offs
        )

    def _call_with_other_types(self, left: Any, right: Any, offs: Any) -> Tensor:
        if torch.overrides.has_torch_function((left, right, offs)):  # an fx proxy, say
            return self.op(left, right, offs)
        found = ", ".join(type(value).__name__ for value in (left, right, offs))
        raise TypeError(f"{self.name}: both operands and offs must be tensors, found {found}.")

    def _record(self, function: Any, left: Tensor, right: Tensor, offs: Tensor) -> Tensor:
        result: Tensor = function.apply(*_dispatch.autocast_inputs(left, right), offs, self)
        return result

    def backward(self, ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors
        wanted = zip(self.gradients, ctx.needs_input_grad, strict=False)
        return *(gradient(grad, *saved) if needed else None for gradient, needed in wanted), None

    def _register(self, library: torch.library.Library) -> None:
        def fake(left: Tensor, right: Tensor, offs: Tensor) -> Tensor:
            return left.new_empty(self.shape(left, right, offs))

        _dispatch.register_fake(library, self.name, fake)
        _transforms.register(library, self.name, self._differentiable)
        _dispatch.register_autocast(library, self.name)
        _dispatch.register_fallback(library, self.name)


class _Eager(torch.autograd.Function):
    """Both modes of autograd, at less than half the overhead of the form that torch.func needs."""

    @staticmethod
    def forward(ctx: Any, left: Tensor, right: Tensor, offs: Tensor, op: _Bilinear) -> Tensor:
        ctx.op = op
        ctx.save_for_backward(left, right, offs)
        ctx.save_for_forward(left, right, offs)
        return op.kernel(left, right, offs)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        return *ctx.op.backward(ctx, *grads), None

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor) -> Tensor:
        left, right, offs = ctx.saved_tensors
        result: Tensor = ctx.op(tangents[0], right, offs) + ctx.op(left, tangents[1], offs)
        return result


class _Transformed(torch.autograd.Function):
    """The form that torch.func needs."""

    @staticmethod
    def forward(left: Tensor, right: Tensor, offs: Tensor, op: _Bilinear) -> Tensor:
        return op.kernel(left, right, offs)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        *tensors, ctx.op = inputs
        ctx.save_for_backward(*tensors)
        ctx.save_for_forward(*tensors)

    backward = staticmethod(_Eager.backward)
    jvp = staticmethod(_Eager.jvp)

    @staticmethod
    def vmap(info: Any, in_dims: tuple[int | None, ...], *inputs: Any) -> tuple[Tensor, int]:
        *tensors, op = inputs
        slices = (
            [tensor] * info.batch_size if dim is None else tensor.unbind(dim)
            for tensor, dim in zip(tensors, in_dims, strict=False)
        )
        return torch.stack([op(*arguments) for arguments in zip(*slices, strict=True)]), 0


def _stored_transposed(w: Tensor) -> bool:
    """Whether to make a weight's gradient transposed too, which spares autograd a copy of it."""
    return w.stride(-2) == 1 and w.stride(-1) != 1


def _mm_shape(x: Tensor, w: Tensor, offs: Tensor) -> tuple[int, ...]:
    product = (x.shape[0], w.shape[-1])
    return product if w.dim() == 3 else (offs.shape[0], *product)


def _mm_grad_x(grad: Tensor, x: Tensor, w: Tensor, offs: Tensor) -> Tensor:
    return MM(grad, w.mT, offs) if w.dim() == 3 else MM(w, grad.mT, offs).mT


def _mm_grad_w(grad: Tensor, x: Tensor, w: Tensor, offs: Tensor) -> Tensor:
    if w.dim() == 3 and _stored_transposed(w):
        return MM(grad.mT, x, offs).mT
    return MM(x.mT, grad, offs)


def _bmm_grad_w(grad: Tensor, x: Tensor, w: Tensor, offs: Tensor) -> Tensor:
    return OUTER(x, grad, offs).mT if _stored_transposed(w) else OUTER(grad, x, offs)


MM: _Bilinear = _Bilinear("grouped_mm", _mm_shape, (_mm_grad_x, _mm_grad_w))
BMM: _Bilinear = _Bilinear(
    "grouped_bmm",
    lambda x, w, offs: (x.shape[0], x.shape[1], w.shape[2]),
    (lambda grad, x, w, offs: BMM(grad, w.mT, offs), _bmm_grad_w),
)
OUTER: _Bilinear = _Bilinear(
    "grouped_outer",
    lambda a, b, offs: (offs.shape[0], a.shape[1], a.shape[2], b.shape[2]),
    (
        lambda grad, a, b, offs: BMM(b, grad, offs),
        lambda grad, a, b, offs: BMM(a, grad.mT, offs),
    ),
)
