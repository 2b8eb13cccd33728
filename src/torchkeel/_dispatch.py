"""What every operator gets from Python, because the stable ABI has none of it."""

import contextlib
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NoReturn

import torch
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling
from torch.overrides import has_torch_function

from . import _native
from ._core.kernels import ON_FIRST_USE as ON_FIRST_USE
from ._core.kernels import check_plain
from ._core.kernels import note_use as _note_use
from ._core.modes import device_type as device_type

# torch's private shortcuts, each with a stand-in that is slower but right should a release drop it.
_below_autograd = getattr(torch._C, "_AutoDispatchBelowAutograd", contextlib.nullcontext)
_transforms_active = getattr(torch._C, "_are_functorch_transforms_active", lambda: True)
_any_autocast = getattr(torch._C, "_is_any_autocast_enabled", lambda: True)
_call_boxed = getattr(torch._C, "_dispatch_call_boxed", None)

_AUTOCAST_KEYS = {"cpu": "AutocastCPU", "cuda": "AutocastCUDA", "xpu": "AutocastXPU"}


def is_transformed() -> bool:
    """Whether forward-mode autograd or a torch.func transform may be watching the call."""
    return getattr(forward_ad, "_current_level", 0) >= 0 or _transforms_active()


def outside_the_graph(function: Callable[..., Any], *arguments: Any) -> Any:
    """For a transformed call under torch.compile: a registered operator would drop tangents."""
    return torch.compiler.disable(function)(*arguments)  # type: ignore[no-untyped-call]


def operator(name: str) -> Any:
    """The operator `torchkeel::<name>`. None only while `doctor` reports a library that failed."""
    return getattr(torch.ops.torchkeel, name).default if _native.LOADED else None


def kernel(
    name: str,
    translate: Callable[[RuntimeError], RuntimeError] = _native.translate,
    traced: Callable[..., Any] | None = None,
) -> Callable[..., Any]:
    """The operator `name` with each error in its own class, for a call that autograd may ignore.

    It skips the operator's autograd kernel, which would double the cost of a small call. After a
    graph break dynamo starts again in inner frames; it then finds `traced`, or the plain operator.
    """
    op = operator(name)
    in_graph = traced or op
    handle = getattr(op, "_handle", None)
    # This spares the search of each argument for `__torch_function__`.
    direct = partial(_call_boxed, handle) if _call_boxed and handle else op

    def call(*arguments: Any) -> Any:
        if is_dynamo_compiling():
            return in_graph(*arguments)
        if ON_FIRST_USE:
            _note_use(arguments[0])
        try:
            with _below_autograd():
                return (op if has_torch_function(arguments) else direct)(*arguments)
        except RuntimeError as error:
            check_plain(name, *arguments)
            raise translate(error) from None

    return call


def register_once(key: str, register: Callable[[torch.library.Library], None]) -> None:
    def run() -> torch.library.Library:
        library = torch.library.Library("torchkeel", "FRAGMENT")  # type: ignore[no-untyped-call]
        register(library)
        return library

    if _native.LOADED:
        _native.PACKAGE.once(key, run)


def _implement(library: Any, name: str, kernel: Callable[..., object], key: str) -> None:
    library.impl(name, kernel, key)


def register_fake(library: torch.library.Library, name: str, fake: Callable[..., object]) -> None:
    """One meta tensor among real ones also leads here, and must not get an unwritten output."""

    def checked(*arguments: object) -> object:
        devices = {str(value.device) for value in arguments if isinstance(value, torch.Tensor)}
        if len(devices) > 1 and "meta" in devices:
            listed = " and ".join(sorted(devices))
            raise RuntimeError(f"{name}: found tensors on {listed}. Move them to one device.")
        _note_use(arguments[0])  # a compiled graph calls the operator itself
        return fake(*arguments)

    torch.library.register_fake(f"torchkeel::{name}", checked, lib=library)


def register_fallback(library: torch.library.Library, name: str) -> None:
    """Makes a call on a device with no kernel say why it has none."""
    _implement(library, name, partial(_refuse, name), "CompositeExplicitAutograd")


def _refuse(name: str, *arguments: object) -> NoReturn:
    tensors = [value for value in arguments if isinstance(value, torch.Tensor)]
    for tensor in tensors:
        if tensor.layout != torch.strided:
            raise _native.UnsupportedError(
                f"{name} takes dense tensors, found {tensor.layout}. Call .to_dense() first."
            )
    device = next((t.device.type for t in tensors if t.device.type != "cpu"), "cpu")
    backend = _native.BACKENDS.get(_native.backend_for(device))
    why = backend.refusal() if backend else "torchkeel has no backend for it. Use cpu, cuda or xpu."
    raise _native.UnsupportedError(f"{name} can't run on {device}: {why}")


def register_autocast(library: torch.library.Library, name: str) -> None:
    """Under autocast, runs the operator in the region's type, as torch does its matrix products."""
    for device, key in _AUTOCAST_KEYS.items():
        _implement(library, name, partial(_autocast, operator(name), device), key)


def autocasts(tensor: torch.Tensor) -> bool:
    return _any_autocast() and torch.is_autocast_enabled(device_type(tensor))


def autocast_inputs(*arguments: Any) -> Sequence[Any]:
    """`arguments`, cast as autocast asks on the first one's device. float64 stays, as in torch."""
    if not autocasts(arguments[0]):
        return arguments
    dtype = torch.get_autocast_dtype(device_type(arguments[0]))
    return [
        value.to(dtype)
        if isinstance(value, torch.Tensor)
        and value.is_floating_point()
        and value.dtype != torch.float64
        else value
        for value in arguments
    ]


def _autocast(op: Callable[..., object], device: str, *arguments: object) -> object:
    inputs = autocast_inputs(*arguments)
    with torch.autocast(device, enabled=False):
        return op(*inputs)
