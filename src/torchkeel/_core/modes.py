"""Which of torch's modes are watching a call: autocast, autograd and the torch.func transforms."""

import contextlib
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

# torch's private shortcuts, each with a stand-in that is slower but right should a release drop it.
below_autograd = getattr(torch._C, "_AutoDispatchBelowAutograd", contextlib.nullcontext)
_transforms_active = getattr(torch._C, "_are_functorch_transforms_active", lambda: True)
_any_autocast = getattr(torch._C, "_is_any_autocast_enabled", lambda: True)
_any_requires_grad = getattr(torch._C, "_any_requires_grad", lambda *values: True)
dispatch_modes = getattr(torch._C, "_len_torch_dispatch_stack", lambda: 1)
_function_modes = getattr(torch._C, "_is_torch_function_mode_enabled", lambda: True)
is_tracing = getattr(torch._C, "_is_tracing", lambda: True)


def device_type(tensor: Tensor) -> str:
    """The tensor's type of GPU, or else "cpu". `tensor.device.type` takes three times as long."""
    return "cuda" if tensor.is_cuda else "xpu" if tensor.is_xpu else "cpu"


def needs_gradient(values: Iterable[Any]) -> bool:
    if torch.is_grad_enabled():
        for value in values:
            if value is not None and getattr(value, "requires_grad", False):
                return True
    return False


def in_forward_mode() -> bool:
    return getattr(forward_ad, "_current_level", 0) >= 0


def is_transformed() -> bool:
    """Whether forward-mode autograd or a torch.func transform may be watching the call."""
    return getattr(forward_ad, "_current_level", 0) >= 0 or _transforms_active()


def is_watched(*tensors: Tensor | None) -> bool:
    """Whether anything may record or change an eager call on these plain tensors."""
    return bool(
        (torch.is_grad_enabled() and _any_requires_grad(*tensors))
        or _any_autocast()
        or dispatch_modes()
        or _function_modes()
        or is_tracing()
        or is_transformed()
    )


def has_tangents(values: Iterable[Any]) -> bool:
    return in_forward_mode() and any(
        isinstance(value, Tensor) and forward_ad.unpack_dual(value).tangent is not None  # type: ignore[no-untyped-call]
        for value in values
    )


def transforms() -> list[str]:
    """The torch.func transforms around the call: "Grad", "Jvp", "Vmap" or "Functionalize"."""
    return [level.key().name for level in torch._C._functorch.get_interpreter_stack() or ()]


def autocasts(tensor: Tensor) -> bool:
    return _any_autocast() and torch.is_autocast_enabled(device_type(tensor))


def autocast_inputs(*arguments: Any) -> Sequence[Any]:
    """`arguments`, cast as autocast asks on the first one's device.

    float64 stays, as in torch. So do 8 bits, which mean nothing without their scale.
    """
    if not autocasts(arguments[0]):
        return arguments
    dtype = torch.get_autocast_dtype(device_type(arguments[0]))
    return [
        value.to(dtype)
        if isinstance(value, Tensor) and value.is_floating_point() and value.itemsize in (2, 4)
        else value
        for value in arguments
    ]
