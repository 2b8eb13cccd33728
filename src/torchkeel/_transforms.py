"""Gives an operator itself its derivatives, in both modes and under every torch.func transform.

A compiled graph or an exported program calls the operator, and not the function that users see.
With only `torch.library.register_autograd`, it would drop forward mode's tangents in silence.
"""

from collections.abc import Callable
from typing import Any

import torch

from . import _native

# torch.func takes a call at this key, before any of its transforms has handled it.
_BEFORE_TRANSFORMS = "FuncTorchDynamicLayerFrontMode"


def register(library: Any, name: str, differentiable: Callable[..., Any]) -> None:
    """`differentiable` runs the operator through an autograd.Function that torch.func accepts.

    It must do so for every call: inside a compiled graph, only that can see a tangent.
    """
    torchs_own: Any = torch.library.get_kernel(f"torchkeel::{name}", _BEFORE_TRANSFORMS)

    def transform(keys: Any, *arguments: Any) -> Any:
        active = [layer.key().name for layer in torch._C._functorch.get_interpreter_stack()]
        # No autograd.Function can be functionalized, and an operator that mutates nothing needn't.
        if active[-1] == "Functionalize":
            return torchs_own.call_boxed(keys, *arguments)
        if "Functionalize" in active and active[-1] != "Vmap":
            raise _native.UnsupportedError(
                f"{name} can't be differentiated inside torch.func.functionalize. "
                "Swap the two, as in grad(functionalize(f))."
            )
        return differentiable(*arguments)

    library.impl(name, differentiable, "Autograd")
    library.impl(name, transform, _BEFORE_TRANSFORMS, with_keyset=True)
