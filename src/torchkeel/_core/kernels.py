"""Calls a native operator by the shortest way, and gives each of its errors the right class."""

from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.overrides import has_torch_function

from . import flops, library, native
from .modes import below_autograd, device_type, dispatch_modes

_call_boxed = getattr(torch._C, "_dispatch_call_boxed", None)

# What to do, once, before the first call on a type of device.
ON_FIRST_USE: dict[str, Callable[[], None]] = native.first_use_warnings()


def note_use(first: object) -> None:
    if isinstance(first, Tensor) and (action := ON_FIRST_USE.pop(device_type(first), None)):
        action()


def boxed(op: Any) -> Callable[..., Any]:
    """`op`, without the search of each argument for `__torch_function__`."""
    handle = getattr(op, "_handle", None)
    return partial(_call_boxed, handle) if _call_boxed and handle else op


def without_autograd(name: str) -> Callable[..., Any]:
    """An operator for calls that nothing watches, which passes autograd with no guard."""
    library.register_once(
        name, lambda into: into.impl(name, torch.library.fallthrough_kernel, "Autograd")
    )
    return boxed(library.operator(name))


def direct(
    op: Any, translate: Callable[[RuntimeError], RuntimeError], in_graph: Callable[..., Any]
) -> Callable[..., Any]:
    """`op` for a call that autograd may ignore.

    It skips the operator's autograd kernel, which would double the cost of a small call. After a
    graph break dynamo starts again in inner frames, and then finds `in_graph`.
    """
    plain = boxed(op)

    def call(*arguments: Any) -> Any:
        if is_dynamo_compiling():
            return in_graph(*arguments)
        if ON_FIRST_USE:
            note_use(arguments[0])
        if dispatch_modes():
            flops.announce()
        try:
            with below_autograd():
                return (op if has_torch_function(arguments) else plain)(*arguments)
        except RuntimeError as error:
            check_plain(op._opname, *arguments)
            raise translate(error) from None

    return call


def check_plain(name: str, *arguments: object) -> None:
    """Refuses the kinds of tensor that no kernel takes."""
    for tensor in arguments:
        if not isinstance(tensor, Tensor):
            continue
        if tensor.is_nested:
            found = "a nested one. Pass its .values() and .offsets(), or pad it"
        elif tensor.layout != torch.strided:
            found = f"{tensor.layout}. Call .to_dense() first"
        elif type(tensor).__name__ == "DTensor":
            found = "a DTensor. Pass its .to_local() or .full_tensor()"
        else:
            continue
        raise native.UnsupportedError(f"{name} takes dense tensors, found {found}.") from None


def refuse(name: str, *arguments: object) -> NoReturn:
    """The kernel of every device that has none of its own. It says why."""
    check_plain(name, *arguments)
    tensors = [value for value in arguments if isinstance(value, Tensor)]
    device = next((t.device.type for t in tensors if t.device.type != "cpu"), "cpu")
    backend = native.BACKENDS.get(native.backend_for(device))
    why = backend.refusal() if backend else "torchkeel has no backend for it. Use cpu, cuda or xpu."
    raise native.UnsupportedError(f"{name} can't run on {device}: {why}")
