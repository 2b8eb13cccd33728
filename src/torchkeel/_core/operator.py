"""Makes a native op a torch operator. The stable ABI has no fake tensors, autograd or autocast."""

from collections import namedtuple
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from operator import itemgetter
from typing import Any, ClassVar, Generic, TypeVar

import torch
from torch import Tensor
from torch.compiler import is_compiling

from . import flops, kernels, library, modes, native, refusal
from .functions import Eager, Transformed
from .modes import is_transformed, needs_gradient

# A named tuple of a call's arguments, whose fields are those of the operator's schema.
Arguments = Any
Results = TypeVar("Results")

_AUTOCAST_KEYS = {"cpu": "AutocastCPU", "cuda": "AutocastCUDA", "xpu": "AutocastXPU"}
# torch.func takes a call at this key, before any of its transforms has handled it.
_BEFORE_TRANSFORMS = "FuncTorchDynamicLayerFrontMode"


class Operator(Generic[Results]):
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
        names = [argument.name for argument in schema]
        self.arguments: Any = namedtuple(name, names, defaults=[None] * len(names))  # type: ignore[misc]
        self._defaults = tuple(argument.default_value for argument in schema)
        places = [i for i, argument in enumerate(schema) if "Tensor" in str(argument.type)]
        self._tensors = itemgetter(slice(max(places, default=0) + 1))
        self.has_jvp = type(self).jvp is not Operator.jvp
        library.register_once(name, self.register)

    def fake(self, call: Arguments) -> Any:
        """Empty results, laid out as the kernels do it."""
        raise NotImplementedError

    def keep(self, call: Arguments, results: Any) -> Sequence[Any]:
        """What `backward` and `jvp` need."""
        return self.why_no_gradient(call), *refusal.describe(call)

    def why_no_gradient(self, call: Arguments) -> str:
        return self.no_gradient

    def backward(self, kept: Any, grads: Any, needed: Any) -> Mapping[str, Tensor | None]:
        """The gradients, by argument. `needed` says for each whether anyone wants it.

        A result that the loss doesn't use has None in `grads`, but not all do.
        """
        found = refusal.gradients(kept[0], grads, kept[1:])
        return dict(zip(self.arguments._fields, found, strict=True))

    def jvp(self, kept: Any, tangents: Any) -> Any:
        """The results' tangents. An argument that has none has None in `tangents`."""
        family = self.name.partition("_")[0]
        raise native.UnsupportedError(
            f"{family} has no forward-mode derivative. Use torch.func.vjp or backward()."
        )

    def vmap(self, size: int, dims: Sequence[int | None], inputs: Sequence[Any]) -> Any:
        """The results for a batch of calls, which is their first dimension."""
        slices = (
            [value] * size if dim is None else value.unbind(dim)
            for value, dim in zip(inputs, dims, strict=True)
        )
        each: list[Any] = [self(*call) for call in zip(*slices, strict=True)]
        if isinstance(each[0], Tensor):
            return torch.stack(each)
        return tuple(map(torch.stack, zip(*each, strict=True)))

    def flops(self, call: Arguments) -> int:
        """For FlopCounterMode, which counts matrix products alone."""
        return 0

    def translate(self, error: RuntimeError) -> RuntimeError:
        return native.translate(error)

    def graph_operator(self, inputs: Sequence[Any]) -> Any:
        """The operator that stands for a call in a graph."""
        return self.op

    def __call__(self, *inputs: Any) -> Results:
        results: Results
        if is_compiling():
            results = self.in_graph(*inputs)
        elif is_transformed():
            results = self._transformed(*inputs)
        elif needs_gradient(self._tensors(inputs)):
            results = self.record(Eager, inputs)
        else:
            results = self.kernel(*inputs)
        return results

    def in_graph(self, *inputs: Any) -> Any:
        """What a compiled or exported graph holds for a call."""
        op = self.graph_operator(inputs)
        # Outside the graph a refusal keeps its class, where the compiler would wrap it.
        if not self.has_jvp and (
            modes.in_forward_mode() if self.differentiable else is_transformed()
        ):
            return torch.compiler.disable(self._transformed)(*inputs)  # type: ignore[no-untyped-call]
        if self.differentiable:
            return op(*inputs)
        sources = [value for value in inputs if isinstance(value, Tensor) and value.requires_grad]
        if not sources or not torch.is_grad_enabled():
            return op(*inputs)
        results = op(
            *[v.detach() if isinstance(v, Tensor) and v.requires_grad else v for v in inputs]
        )
        return refusal.attach(self.no_gradient, results, sources)

    def record(self, function: Any, inputs: Sequence[Any]) -> Any:
        """Runs a call as the autograd `function`."""
        return function.apply(self, *(modes.autocast_inputs(*inputs) if self.autocasts else inputs))

    def named(self, inputs: Sequence[Any]) -> Arguments:
        """A call may leave out its last arguments where they have their defaults, as torch does."""
        return self.arguments(*inputs, *self._defaults[len(inputs) :])

    def register(self, into: Any) -> None:
        into.impl(self.name, self.kernel_elsewhere(), "CompositeExplicitAutograd")
        torch.library.register_fake(self.op, self._fake, lib=into)
        flops.FORMULAS[self.op.overloadpacket] = self._flops
        # A graph calls the operator itself, and only an autograd.Function sees a tangent there. An
        # operator with no derivative does without, which spares its calls a visit to Python.
        if self.differentiable:
            into.impl(self.name, self._autograd, "Autograd")
        torchs_own = torch.library.get_kernel(self.op, _BEFORE_TRANSFORMS)
        transform = partial(self._transform, torchs_own)
        into.impl(self.name, transform, _BEFORE_TRANSFORMS, with_keyset=True)
        for device, key in _AUTOCAST_KEYS.items() if self.autocasts else ():
            into.impl(self.name, partial(_autocast, self.op, device), key)

    def kernel_elsewhere(self) -> Callable[..., Any]:
        """The kernel of each device for which no backend has registered one."""
        return partial(kernels.refuse, self.name)

    def _autograd(self, *inputs: Any) -> Any:
        return self.record(Eager, self.named(inputs))

    def _flops(self, *inputs: Any, **_: Any) -> int:
        return self.flops(self.named(inputs))

    def _fake(self, *inputs: Any) -> Any:
        # One meta tensor among real ones also leads here, and must not get an unwritten output.
        devices = {str(value.device) for value in inputs if isinstance(value, Tensor)}
        if len(devices) > 1 and "meta" in devices:
            listed = " and ".join(sorted(devices))
            raise RuntimeError(f"{self.name}: found tensors on {listed}. Move them to one device.")
        kernels.note_use(inputs[0])  # a compiled graph calls the operator itself
        return self.fake(self.named(inputs))

    def _transformed(self, *inputs: Any) -> Any:
        if modes.transforms():
            return self.graph_operator(inputs)(*inputs)
        return self.record(Eager, inputs)

    def _transform(self, torchs_own: Any, keys: Any, *inputs: Any) -> Any:
        *outer, innermost = modes.transforms()
        # No autograd.Function can be functionalized, and an operator that mutates nothing needn't.
        if innermost == "Functionalize" and not self.op._schema.is_mutable:
            return torchs_own.call_boxed(keys, *inputs)
        if innermost == "Functionalize":
            raise native.UnsupportedError(
                f"torch.func.functionalize can't take {self.name}, which writes in place. "
                "Use torch.compile or torch.export."
            )
        if "Functionalize" in outer and innermost != "Vmap":
            raise native.UnsupportedError(
                f"{self.name} can't be differentiated inside torch.func.functionalize. "
                "Swap the two, as in grad(functionalize(f))."
            )
        return self.record(Transformed, self.named(inputs))


def _autocast(op: Callable[..., object], device: str, *arguments: object) -> object:
    inputs = modes.autocast_inputs(*arguments)
    with torch.autocast(device, enabled=False):
        return op(*inputs)
