"""Shapes and derivatives of the grouped ops, each of which is linear in both operands."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ..._core import modes, refusal
from ..._core.operator import Arguments, Operator


class _Bilinear(Operator[Tensor]):
    """Takes two operands and the offsets."""

    autocasts = True

    def product(self, left: Tensor, right: Tensor, offs: Tensor) -> Tensor:
        if isinstance(left, Tensor) and isinstance(right, Tensor) and isinstance(offs, Tensor):
            result: Tensor = self(left, right, offs)
        elif torch.overrides.has_torch_function((left, right, offs)):  # an fx proxy, say
            result = self.op(left, right, offs)
        else:
            found = ", ".join(type(value).__name__ for value in (left, right, offs))
            raise TypeError(f"{self.name}: both operands and offs must be tensors, found {found}.")
        return result

    def keep(self, call: Arguments, results: Any) -> Sequence[Any]:
        return tuple(call)

    def jvp(self, kept: Any, tangents: Any) -> Any:
        (left, right, offs), (of_left, of_right, _) = kept, tangents
        if of_left is None or of_right is None:
            return self(left, of_right, offs) if of_left is None else self(of_left, right, offs)
        return self(of_left, right, offs) + self(left, of_right, offs)


def _stored_transposed(w: Tensor) -> bool:
    """Whether to make a weight's gradient transposed too, which spares autograd a copy of it."""
    return w.stride(-2) == 1 and w.stride(-1) != 1


class _Mm(_Bilinear):
    def fake(self, call: Arguments) -> Any:
        groups = () if call.w.dim() == 3 else call.offs.shape[:1]
        return call.x.new_empty(*groups, call.x.shape[0], call.w.shape[-1])

    def backward(self, kept: Any, grads: Any, needed: Any) -> Mapping[str, Tensor | None]:
        (x, w, offs), (grad,), found = kept, grads, {}
        if needed.x:
            found["x"] = MM(grad, w.mT, offs) if w.dim() == 3 else MM(w, grad.mT, offs).mT
        if needed.w:
            transposed = w.dim() == 3 and _stored_transposed(w)
            found["w"] = MM(grad.mT, x, offs).mT if transposed else MM(x.mT, grad, offs)
        return found

    def flops(self, call: Arguments) -> int:
        return int(2 * call.x.numel() * call.w.shape[-1])


class _Bmm(_Bilinear):
    def fake(self, call: Arguments) -> Any:
        return call.x.new_empty(call.x.shape[0], call.x.shape[1], call.w.shape[2])

    def backward(self, kept: Any, grads: Any, needed: Any) -> Mapping[str, Tensor | None]:
        (x, w, offs), (grad,), found = kept, grads, {}
        is_last = not (torch.is_grad_enabled() or modes.is_transformed())
        if needed.x and needed.w and is_last and not _stored_transposed(w):
            return dict(zip("xw", BMM_BACKWARD(grad, x, w, offs), strict=True))
        if needed.x:
            found["x"] = BMM(grad, w.mT, offs)
        if needed.w:
            found["w"] = OUTER(x, grad, offs).mT if _stored_transposed(w) else OUTER(grad, x, offs)
        return found

    def flops(self, call: Arguments) -> int:
        return int(2 * call.x.numel() * call.w.shape[2])


class _BmmBackward(Operator[tuple[Tensor, Tensor]]):
    """Both gradients of grouped_bmm, which a backend may make in one pass."""

    autocasts, differentiable = True, False
    no_gradient = "grouped_bmm_backward has no gradient. Pass create_graph=True to backward."

    def fake(self, call: Arguments) -> Any:
        return call.x.new_empty(call.x.shape), call.w.new_empty(call.w.shape)

    def flops(self, call: Arguments) -> int:
        return 2 * BMM.flops(call)


class _Outer(_Bilinear):
    def fake(self, call: Arguments) -> Any:
        a, b, offs = call
        return a.new_empty(offs.shape[0], a.shape[1], a.shape[2], b.shape[2])

    def backward(self, kept: Any, grads: Any, needed: Any) -> Mapping[str, Tensor | None]:
        (a, b, offs), (grad,) = kept, grads
        return {
            "a": BMM(b, grad, offs) if needed.a else None,
            "b": BMM(a, grad.mT, offs) if needed.b else None,
        }

    def flops(self, call: Arguments) -> int:
        return int(2 * call.a.numel() * call.b.shape[2])


class _Scaled(Operator[Tensor]):
    """grouped_mm with weights of 8 bits. Only activations that are wider have a gradient."""

    def fake(self, call: Arguments) -> Any:
        return call.x.new_empty(call.x.shape[0], call.w.shape[-1], dtype=call.out_dtype)

    def keep(self, call: Arguments, results: Any) -> Sequence[Any]:
        return call.w, call.offs, call.w_scale, call.x_scale is None, refusal.describe(call)

    def backward(self, kept: Any, grads: Any, needed: Any) -> Mapping[str, Tensor | None]:
        (w, offs, scale, is_wide, likes), (grad,) = kept, grads
        names = ("w", "w_scale") if is_wide else ("x", "w", "x_scale", "w_scale")
        found: dict[str, Tensor | None] = {}
        if lacking := next((name for name in names if getattr(needed, name)), None):
            why = f"grouped_mm: {lacking} gets no gradient where w has 8 bits. Detach it."
            found |= zip(needed._fields, refusal.gradients(why, grads, likes), strict=True)
        if needed.x and is_wide:
            # A matrix of scales has one for each column, and a vector one for each group.
            scale = (
                scale[..., None] if scale.dim() == 2 else scale.mT if scale.dim() == 3 else scale
            )
            found["x"] = self(grad, w.mT, offs, None, scale, grad.dtype)
        return found

    def flops(self, call: Arguments) -> int:
        return MM.flops(call)


BMM_BACKWARD = _BmmBackward("grouped_bmm_backward")
SCALED = _Scaled("grouped_mm_scaled")
MM, BMM, OUTER = _Mm("grouped_mm"), _Bmm("grouped_bmm"), _Outer("grouped_outer")
