"""What the linear-algebra operators share: a failed item's error, and batches under vmap."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ..._core import library, modes
from ..._core.operator import Operator

Pair = tuple[Tensor, Tensor]

# The operators' argument `check`: whether a failed item raises, and under which function's name.
UNCHECKED, CHECKED, CHECKED_EX = range(3)


class MatrixOperator(Operator[Pair]):
    """Takes batches of matrices and then one option, and gives two tensors.

    A compiled graph calls its operators itself. So each has a twin, `<name>_checked`, which gives
    the graph LinAlgError, and keeps a call that waits for the GPU out of its CUDA graphs. Saved
    programs hold both names.
    """

    def __init__(self, name: str, plain: "MatrixOperator | None" = None) -> None:
        self.plain = plain or self
        super().__init__(name)
        if plain is None:
            library.register_once(f"the schema of {name}_checked", self._define_twin)
            self.twin = type(self)(f"{name}_checked", self)

    def gradients(self, kept: Any, grads: Any, needed: Any) -> Mapping[str, Tensor | None]:
        raise NotImplementedError

    def tangents(self, kept: Any, tangents: Any) -> tuple[Tensor, Tensor | None]:
        raise NotImplementedError

    def checks(self, option: int) -> bool:
        return option != UNCHECKED

    def graph_operator(self, inputs: Sequence[Any]) -> Any:
        return self.plain.twin.op if self.checks(inputs[-1]) else self.plain.op

    def kernel_elsewhere(self) -> Callable[..., Any]:
        return super().kernel_elsewhere() if self.plain is self else self.plain.kernel

    def translate(self, error: RuntimeError) -> RuntimeError:
        kind, _, message = str(error).partition(": ")
        if kind == "linalg failed":
            failure: RuntimeError = torch.linalg.LinAlgError(message)  # type: ignore[attr-defined]
            return failure
        return super().translate(error)

    def backward(self, kept: Any, grads: Any, needed: Any) -> Mapping[str, Tensor | None]:
        with _full_precision(kept[0]):
            return self.gradients(kept, grads, needed)

    def jvp(self, kept: Any, tangents: Any) -> Any:
        with _full_precision(kept[0]):
            return self.tangents(kept, tangents)

    def vmap(self, size: int, dims: Sequence[int | None], inputs: Sequence[Any]) -> Any:
        *matrices, option = inputs
        batched = [
            tensor.expand(size, *tensor.shape) if dim is None else tensor.movedim(dim, 0)
            for tensor, dim in zip(matrices, dims, strict=False)
        ]
        return self.plain(*batched, option)

    def _define_twin(self, into: Any) -> None:
        schema = str(self.op._schema)
        signature = schema[schema.index("(") :]
        into.define(f"{self.name}_checked{signature}", tags=[torch.Tag.cudagraph_unsafe])


def _full_precision(like: Tensor) -> torch.autocast:
    """Keeps autocast away from the matrix products of a derivative."""
    return torch.autocast(modes.device_type(like), enabled=False)
