"""The call that a mask's first layer came to, for the later layers that ask the same.

Decoding waits for the host, where the way to that call takes as long as the call itself.
"""

from operator import is_
from typing import Any

from torch import Tensor

from .._ops.attention import calls, quick

_OPTIONS = frozenset({"window", "mask", "seqused_k"})


class Repeat:
    def __init__(self, call: dict[str, Any], q: Tensor, k: Tensor, more: dict[str, Any]) -> None:
        self._asked = q.shape, k.shape, q.device, *more
        self._values = tuple(more.values())
        self._limits = calls.limits(call["window"])
        self._mask, self._used = call["mask"], call["seqused_k"]

    @staticmethod
    def can_make(call: dict[str, Any], q: Tensor) -> bool:
        tensors = (value for value in call.values() if isinstance(value, Tensor))
        return call.keys() == _OPTIONS and all(tensor.device == q.device for tensor in tensors)

    def __call__(
        self, q: Tensor, k: Tensor, v: Tensor, scale: float | None, more: dict[str, Any]
    ) -> Tensor | None:
        """The layer's output, or None if it asks for something else or needs the usual way."""
        asked = q.shape, k.shape, q.device, *more
        if asked != self._asked or not all(map(is_, more.values(), self._values)):
            return None
        return quick.attend(q, k, v, self._mask, self._used, scale, self._limits, False, True)
