"""What every operator gets from Python, because the stable ABI has none of it."""

import contextlib
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NoReturn

import torch

from . import _native

# torch's private shortcuts, each with a stand-in that is slower but right should a release drop it.
below_autograd = getattr(torch._C, "_AutoDispatchBelowAutograd", contextlib.nullcontext)
_transforms_active = getattr(torch._C, "_are_functorch_transforms_active", lambda: True)


def is_transformed() -> bool:
    """Whether forward-mode autograd or a torch.func transform may be watching the call."""
    return getattr(torch.autograd.forward_ad, "_current_level", 0) >= 0 or _transforms_active()


def outside_the_graph(function: Callable[..., Any], *arguments: Any) -> Any:
    """For a transformed call under torch.compile: a registered operator would drop tangents."""
    return torch.compiler.disable(function)(*arguments)  # type: ignore[no-untyped-call]


def operator(name: str) -> Any:
    """The operator `torchkeel::<name>`. None only while `doctor` reports a library that failed."""
    return getattr(torch.ops.torchkeel, name).default if _native.LOADED else None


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
    backend = _native.BACKENDS.get(device)
    why = backend.refusal() if backend else "torchkeel has no backend for it. Use cpu or cuda."
    raise _native.UnsupportedError(f"{name} can't run on {device}: {why}")


def register_autocast(library: torch.library.Library, name: str) -> None:
    """Under autocast, runs the operator in the region's type, as torch does its matrix products."""
    for device, key in (("cpu", "AutocastCPU"), ("cuda", "AutocastCUDA")):
        _implement(library, name, partial(_autocast, operator(name), device), key)


def autocasts(tensor: torch.Tensor) -> bool:
    return torch.is_autocast_enabled("cuda" if tensor.is_cuda else "cpu")


def autocast_inputs(*arguments: Any) -> Sequence[Any]:
    """`arguments`, cast as autocast asks on the first one's device. float64 stays, as in torch."""
    if not autocasts(arguments[0]):
        return arguments
    dtype = torch.get_autocast_dtype("cuda" if arguments[0].is_cuda else "cpu")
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
