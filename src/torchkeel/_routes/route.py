"""One of torch's operators, ours for it, and the reasons for leaving any call to torch."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch._guards import CompileContext
from torch._subclasses.fake_tensor import is_fake

from .._core import modes

_PLAIN = (Tensor, torch.nn.Parameter)
# The paths that have been timed beside torch.
_TIMED = ("avx2", "avx512", "avx512_bf16", "amx", "sm90")


@dataclass(frozen=True)
class Route:
    # As `routed()` has it.
    name: str
    operator: str
    # Each takes the operator's arguments. The first is asked before all else, so that such a call
    # loses little. The second gives any other reason to leave the call.
    is_small: Callable[..., bool]
    objection: Callable[..., str | None]
    ours: Callable[..., Any]
    # Whether torch composes it of other operators. If so, we take it before autograd and bring our
    # own gradient. Otherwise we take it last, and torch's gradient serves.
    is_composite: bool = False

    @property
    def keys(self) -> Sequence[str]:
        return (
            ("AutogradCPU", "AutogradCUDA", "CPU", "CUDA")
            if self.is_composite
            else ("BackendSelect",)
        )

    def torchs_kernel(self, key: str) -> Callable[..., Any]:
        """It takes the dispatch keys first."""
        op = getattr(torch.ops.aten, self.operator).default
        if self.is_composite:
            return torch.library.get_kernel(op, key).call_boxed
        selecting = torch._C.DispatchKey.BackendSelect
        return lambda keys, *given, **named: op.redispatch(keys.remove(selecting), *given, **named)

    def reason_to_leave(self, arguments: Sequence[Any], options: Mapping[str, Any]) -> str | None:
        first = arguments[0]
        if first.is_nested or first.layout is not torch.strided:
            return "the tensors aren't dense"
        if self.is_small(*arguments):
            return "torch is as fast on a call this small"
        if not all(type(value) in _PLAIN for value in arguments if isinstance(value, Tensor)):
            is_compiled = CompileContext.try_get() is not None and not torch.compiler.is_exporting()
            if not (is_compiled and is_fake(first) and not hasattr(first, "__tensor_flatten__")):
                return "a tensor subclass or an export handles the call"
        elif modes.dispatch_modes() or modes.is_tracing():
            return "a tracer or a dispatch mode watches the call"
        if modes.is_transformed():
            return "torch.func or forward-mode autograd is in use"
        return self.objection(*arguments, **options) or _untimed(first.device)


@functools.cache
def _untimed(device: torch.device) -> str | None:
    # Compiling makes every new tensor a fake one, of which the library can tell nothing.
    with torch.utils._python_dispatch._disable_current_modes():
        try:
            path = torch.ops.torchkeel._path(torch.empty(0, device=device))
        except RuntimeError:
            return f"torchkeel has no kernels for {device.type}"
    return None if path in _TIMED else f"the path {path} is not known to be faster"
