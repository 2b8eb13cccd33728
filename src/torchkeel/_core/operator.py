"""Makes a native op a torch operator. The stable ABI has no fake tensors, autograd or autocast."""

from collections import namedtuple
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from operator import itemgetter
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.compiler import is_compiling

from .. import _native
from . import flops, kernels, library, modes, refusal
from .modes import is_transformed, needs_gradient

# A named tuple of a call's arguments, whose fields are those of the operator's schema.
Arguments = Any

_AUTOCAST_KEYS = {"cpu": "AutocastCPU", "cuda": "AutocastCUDA", "xpu": "AutocastXPU"}


class Operator:
    """Calling it takes the quickest route that serves whichever of torch's modes are on.

    A subclass defines `fake`, and for a gradient `keep` and `backward`, or else `no_gradient`.
    """

    differentiable: ClassVar[bool] = True
    # What backward says of a call that has no gradient.
    no_gradient: ClassVar[str] = ""
    # Whether autocast lowers the inputs' precision, as it does for torch's matrix products.
    autocasts: ClassVar[bool] = False

    def __init__(self, name: str) -> None:
        self.name = name
        self.op = library.operator(name)
        self.kernel = kernels.direct(self.op, self.translate, self.in_graph)
        schema = self.op._schema.arguments if self.op else ()
        self.arguments: Any = namedtuple(name, [argument.name for argument in schema])  # type: ignore[misc]
        places = [i for i, argument in enumerate(schema) if "Tensor" in str(argument.type)]
        self._tensors = itemgetter(slice(max(places, default=0) + 1))
        library.register_once(name, self.register)

    def fake(self, call: Arguments) -> Any:
        """Empty results, laid out as the kernels do it."""
        raise NotImplementedError

    def keep(self, call: Arguments, results: Any) -> Sequence[Any]:
        """The tensors and other values that `backward` and `jvp` need."""
        return refusal.describe(call)

    def backward(self, kept: Any, grads: Any, needed: Any) -> Mapping[str, Tensor | None]:
        """The gradients, by argument. `needed` says for each whether anyone wants it.

        A result that the loss doesn't use has None in `grads`, but not all do.
        """
        found = refusal.gradients(self.no_gradient, grads, kept)
        return dict(zip(self.arguments._fields, found, strict=True))

    def jvp(self, kept: Any, tangents: Any) -> Any:
        """The results' tangents. An argument that has none has None in `tangents`."""
        raise _native.UnsupportedError(
            f"{self.name} has no forward-mode derivative. Use torch.func.vjp or backward()."
        )

    def vmap(self, size: int, dims: Sequence[int | None], inputs: Sequence[Any]) -> Any:
        """The results for a batch of calls, which is their first dimension."""
        slices = (
            [value] * size if dim is None else value.unbind(dim)
            for value, dim in zip(inputs, dims, strict=True)
        )
        each = [self(*call) for call in zip(*slices, strict=True)]
        if isinstance(each[0], Tensor):
            return torch.stack(each)
        return tuple(map(torch.stack, zip(*each, strict=True)))

    def flops(self, call: Arguments) -> int:
        """For FlopCounterMode, which counts matrix products alone."""
        return 0

    def translate(self, error: RuntimeError) -> RuntimeError:
        return _native.translate(error)

    def __call__(self, *inputs: Any) -> Any:
        if is_transformed():
            if is_compiling():  # a graph would drop the tangents
                return torch.compiler.disable(self._transformed)(*inputs)  # type: ignore[no-untyped-call]
            return self._transformed(*inputs)
        if is_compiling():
            return self.in_graph(*inputs)
        if needs_gradient(self._tensors(inputs)):
            return self.record(_Eager, inputs)
        return self.kernel(*inputs)

    def in_graph(self, *inputs: Any) -> Any:
        """What a compiled or exported graph holds for a call."""
        sources = [value for value in inputs if isinstance(value, Tensor) and value.requires_grad]
        if self.differentiable or not sources or not torch.is_grad_enabled():
            return self.op(*inputs)
        results = self.op(
            *[v.detach() if isinstance(v, Tensor) and v.requires_grad else v for v in inputs]
        )
        return refusal.attach(self.no_gradient, results, sources)

    def record(self, function: Any, inputs: Sequence[Any]) -> Any:
        """Runs a call as the autograd `function`."""
        return function.apply(self, *(modes.autocast_inputs(*inputs) if self.autocasts else inputs))

    def register(self, into: Any) -> None:
        into.impl(self.name, partial(kernels.refuse, self.name), "CompositeExplicitAutograd")
        self.describe(into, self.name)

    def describe(self, into: Any, name: str) -> None:
        """Registers all but the kernels, for this operator or for one with the same schema."""
        op = library.operator(name)
        torch.library.register_fake(op, self._fake, lib=into)
        flops.FORMULAS[op.overloadpacket] = lambda *call, **_: self.flops(
            self.arguments._make(call)
        )
        # An autograd kernel in Python would slow every call of a compiled graph down.
        if self.differentiable:
            into.impl(name, self._autograd, "Autograd")
        for device, key in _AUTOCAST_KEYS.items() if self.autocasts else ():
            into.impl(name, partial(_autocast, op, device), key)

    def _fake(self, *inputs: Any) -> Any:
        # One meta tensor among real ones also leads here, and must not get an unwritten output.
        devices = {str(value.device) for value in inputs if isinstance(value, Tensor)}
        if len(devices) > 1 and "meta" in devices:
            listed = " and ".join(sorted(devices))
            raise RuntimeError(f"{self.name}: found tensors on {listed}. Move them to one device.")
        kernels.note_use(inputs[0])  # a compiled graph calls the operator itself
        return self.fake(self.arguments._make(inputs))

    def _autograd(self, *inputs: Any) -> Any:
        if modes.has_tangents(inputs):
            return self.record(_Transformed, inputs)
        if needs_gradient(self._tensors(inputs)):
            return self.record(_Eager, inputs)
        return self.kernel(*inputs)

    def _transformed(self, *inputs: Any) -> Any:
        transforms = modes.transforms()
        if "Functionalize" not in transforms:
            return self.record(_Transformed, inputs)
        if {"Grad", "Jvp"} & {*transforms} or self.op._schema.is_mutable:
            raise _native.UnsupportedError(
                f"{self.name} works under torch.func.functionalize only if it writes to no cache, "
                "and no grad or jvp is around it. Use torch.compile or torch.export."
            )
        return self.in_graph(*inputs)


def _autocast(op: Callable[..., object], device: str, *arguments: object) -> object:
    inputs = modes.autocast_inputs(*arguments)
    with torch.autocast(device, enabled=False):
        return op(*inputs)


def _save(ctx: Any, operator: Operator, inputs: Sequence[Any], results: Any) -> list[Any]:
    kept = operator.keep(operator.arguments._make(inputs), results)
    tensors = [value if isinstance(value, Tensor) else None for value in kept]
    ctx.operator = operator
    ctx.others = [None if isinstance(value, Tensor) else value for value in kept]
    ctx.save_for_backward(*tensors)
    ctx.set_materialize_grads(False)
    return tensors


def _kept(ctx: Any) -> list[Any]:
    pairs = zip(ctx.saved_tensors, ctx.others, strict=True)
    return [other if tensor is None else tensor for tensor, other in pairs]


class _Eager(torch.autograd.Function):
    """Has no `setup_context`, for which torch would inspect the signature at each call."""

    @staticmethod
    def forward(ctx: Any, operator: Operator, *inputs: Any) -> Any:
        results = operator.kernel(*inputs)
        _save(ctx, operator, inputs, results)
        return results

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        arguments, found = ctx.operator.arguments, {}
        if any(grad is not None for grad in grads):
            needed = arguments._make(ctx.needs_input_grad[1:])
            found = ctx.operator.backward(_kept(ctx), grads, needed)
        return None, *map(found.get, arguments._fields)


class _Transformed(torch.autograd.Function):
    """Also serves forward mode and torch.func."""

    @staticmethod
    def forward(operator: Operator, *inputs: Any) -> Any:
        return operator.kernel(*inputs)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.save_for_forward(*_save(ctx, inputs[0], inputs[1:], output))

    backward = staticmethod(_Eager.backward)

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor | None) -> Any:
        return ctx.operator.jvp(_kept(ctx), ctx.operator.arguments._make(tangents[1:]))

    @staticmethod
    def vmap(info: Any, dims: Any, operator: Operator, *inputs: Any) -> Any:
        return operator.vmap(info.batch_size, dims[1:], inputs), 0
