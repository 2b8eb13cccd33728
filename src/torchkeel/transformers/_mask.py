"""The object that a model holds as its mask."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from . import _pattern, _quirks
from ._pattern import Pattern
from ._repeat import Repeat


class Mask:
    """Is shared by all layers of one forward pass. To a model that computes with it, it is eager
    attention's mask, which is made only then."""

    # Models leave a mask of four dimensions as it is.
    ndim = 4

    def __init__(self, pattern: Pattern, dtype: torch.dtype, is_unmasked: bool) -> None:
        self.pattern, self.dtype = pattern, dtype
        # Whether the model was called without an attention_mask.
        self.is_unmasked = is_unmasked
        # Once the model has this, it may have changed it.
        self.dense: Tensor | None = None
        # What the last layer asked about, and the calls that were planned for it.
        self.asked: tuple[Any, ...] = ()
        self.calls: list[dict[str, Any]] = []
        self.repeat: Repeat | None = None

    @property
    def shape(self) -> torch.Size:
        return torch.Size((self.pattern.batch, 1, self.pattern.queries, self.pattern.keys))

    @property
    def device(self) -> torch.device:
        return torch.device(self.pattern.device)

    def dim(self) -> int:
        return self.ndim

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def to(self, *args: Any, **options: Any) -> "Mask | Tensor":
        """It needn't move, since each layer brings what it needs to its own device."""
        if any(isinstance(value, (torch.dtype, Tensor)) for value in (*args, *options.values())):
            return self.as_tensor().to(*args, **options)
        return self

    def flags(self) -> Tensor:
        rule = self.pattern.rule
        return self.pattern.guessed().expand(self.shape) if rule is None else rule()

    def as_tensor(self) -> Tensor:
        if self.dense is None:
            zeros = torch.zeros(self.shape, dtype=self.dtype, device=self.device)
            self.dense = zeros.masked_fill_(~self.flags(), torch.finfo(self.dtype).min)
        return self.dense

    __hash__ = object.__hash__

    def __eq__(self, other: object) -> Any:
        return (
            self.as_tensor() == other if isinstance(other, (int, float, Tensor)) else self is other
        )

    def __ne__(self, other: object) -> Any:
        equal = self == other
        return ~equal if isinstance(equal, Tensor) else not equal

    @classmethod
    def __torch_function__(
        cls, function: Any, types: object, arguments: Any = (), options: Any = None
    ) -> Any:
        named = {name: _plain(value) for name, value in (options or {}).items()}
        return function(*_plain(arguments), **named)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(f"'Mask' object has no attribute {name!r}")
        return getattr(self.as_tensor(), name)


def _plain(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)([_plain(each) for each in value])
    return value.as_tensor() if isinstance(value, Mask) else value


def _as_a_tensor_does(name: str) -> Callable[..., Any]:
    return lambda mask, *others: getattr(mask.as_tensor(), name)(*_plain(others))


for _name in "add radd sub rsub mul rmul truediv neg lt le gt ge getitem setitem len".split():  # noqa: SIM905
    setattr(Mask, f"__{_name}__", _as_a_tensor_does(f"__{_name}__"))


def make_mask(
    sdpa_mask: Callable[..., Tensor], eager_mask: Callable[..., Tensor], **given: Any
) -> Mask | Tensor:
    """The mask function. It is handed two of transformers' own, which ask about every pair."""
    if getattr(given.get("config"), "model_type", None) in _quirks.NEED_EAGERS_MASK:
        return eager_mask(**given)
    padding = given.get("attention_mask")
    if isinstance(padding, Mask):  # Generation makes it ahead of time.
        return padding
    for name in ("q_offset", "kv_offset"):
        # The cache counts on in it, and the flags of several queries may be asked for later.
        if isinstance(given.get(name), Tensor) and given["q_length"] != 1:
            given[name] = given[name].clone()
    given.update(allow_is_causal_skip=False, allow_is_bidirectional_skip=False)
    pattern = _pattern.of_rule(partial(sdpa_mask, **given), given)
    return Mask(pattern, given.get("dtype", torch.float32), padding is None)
