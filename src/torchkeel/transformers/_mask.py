"""What a transformers mask says, in terms of windows and sequences instead of a square of flags."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from .._core.native import UnsupportedError

NO_WINDOW = (-1, -1)


def refuse(what: str) -> UnsupportedError:
    return UnsupportedError(
        f'torchkeel attention can\'t honour {what}. Use attn_implementation="eager" for it.'
    )


class NeedsEveryPairError(Exception):
    """No window or sequences say what this mask does. The dense one serves."""


class Dense:
    """The mask that eager attention would get, which is made only if something needs it."""

    def __init__(self, make: Callable[[], Tensor]) -> None:
        self._make = make
        # Whether the model has computed with it, and so may have changed it.
        self.is_in_use = False

    @cached_property
    def tensor(self) -> Tensor:
        return self._make()


@dataclass(frozen=True)
class Packing:
    """Tokens as sequences that lie end to end. Rows index `[batch * length]`; None takes all."""

    q_starts: Tensor
    k_starts: Tensor
    q_rows: Tensor | None = None
    k_rows: Tensor | None = None


@dataclass(eq=False)
class Mask:
    """Stands where a model expects its mask, and is shared by all layers of one forward pass."""

    batch: int
    queries: int
    keys: int
    stored: int  # more than `keys` where a static cache is not yet full
    window: tuple[int, int] = NO_WINDOW
    # Each is [batch, keys], or None if it would say nothing.
    real: Tensor | None = None  # False for padding
    sequences: Tensor | None = None  # True where a packed sequence begins within a row
    chunks: Tensor | None = None  # True where a chunk does
    chunk_size: int = 0
    is_unmasked: bool = False  # whether the model was called without an attention_mask
    dense: Dense | None = None  # None if the layer was given no mask
    # The tensors by which the last layer told its sequences, and what was made of them.
    told: "tuple[tuple[Tensor, ...], Mask | Packing | None] | None" = field(
        default=None, init=False, repr=False
    )

    # Models leave a mask of four dimensions as it is.
    ndim = 4

    @property
    def shape(self) -> torch.Size:
        return torch.Size((self.batch, 1, self.queries, self.stored))

    def dim(self) -> int:
        return self.ndim

    def to(self, *args: Any, **options: Any) -> "Mask | Tensor":
        if any(isinstance(value, (torch.dtype, Tensor)) for value in (*args, *options.values())):
            return self.as_tensor().to(*args, **options)

        def move(flags: Tensor | None) -> Tensor | None:
            return None if flags is None else flags.to(*args, **options).bool()

        return replace(
            self, real=move(self.real), sequences=move(self.sequences), chunks=move(self.chunks)
        )

    def as_tensor(self) -> Tensor:
        """For a model that computes with its mask."""
        assert self.dense
        self.dense.is_in_use = True
        return self.dense.tensor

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
        arguments, options = tree_map_only(Mask, Mask.as_tensor, (arguments, options or {}))
        return function(*arguments, **options)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(f"'Mask' object has no attribute {name!r}")
        return getattr(self.as_tensor(), name)

    @cached_property
    def starts(self) -> Tensor | None:
        """Where a run of tokens begins that see no others."""
        if self.sequences is None or self.chunks is None:
            return self.chunks if self.sequences is None else self.sequences
        return self.sequences | self.chunks

    def split(self, sequences: Tensor) -> "Mask":
        """With more sequences, each of which counts its chunks from its own first token."""
        if self.sequences is not None:
            sequences = sequences | self.sequences
        chunks = None
        if self.chunk_size:
            real = torch.ones_like(sequences) if self.real is None else self.real
            seen = real.cumsum(1)
            earlier = ((seen - real.long()) * sequences).cummax(1).values
            places = torch.arange(self.keys, device=real.device)
            first = (places * (real & (seen == earlier + 1))).cummax(1).values
            chunks = (places - first) % self.chunk_size == 0
        return replace(self, sequences=sequences, chunks=chunks)

    @cached_property
    def left_padding(self) -> Tensor | None:
        """Each row's padding, if it is all on the left and is all that the rows differ in."""
        if self.real is None or self.starts is not None:
            return None
        return None if (self.real[:, 1:] < self.real[:, :-1]).any() else (~self.real).sum(1)

    @cached_property
    def packing(self) -> Packing:
        like = self.real if self.real is not None else self.starts
        assert like is not None
        real = torch.ones_like(like) if self.real is None else self.real
        starts = torch.zeros_like(like) if self.starts is None else self.starts.clone()
        starts[:, 0] = True
        sequence = starts.flatten().cumsum(0).view_as(starts)
        if self.window == NO_WINDOW and self.starts is None:  # the queries may be other tokens
            q_real = real.new_ones(len(real), self.queries)
            q_sequence = sequence[:, :1].expand_as(q_real)
        else:
            q_real, q_sequence = real[:, -self.queries :], sequence[:, -self.queries :]
        count, k_sequence = int(sequence[-1, -1]) + 1, sequence[real]
        q_starts, k_starts = (
            torch.bincount(numbers, minlength=count).cumsum(0)
            for numbers in (q_sequence[q_real], k_sequence)
        )
        q_rows, k_rows = (None if t.all() else t.flatten().nonzero()[:, 0] for t in (q_real, real))
        slides = any(0 < reach < self.keys - 1 for reach in self.window)
        if slides and k_rows is not None and ((k_rows.diff() > 1) & (k_sequence.diff() == 0)).any():
            raise NeedsEveryPairError("a sliding window across padding that lies between tokens")
        return Packing(q_starts, k_starts, q_rows, k_rows)

    @cached_property
    def trailing(self) -> Packing | None:
        """The queries of padding on the right, which under a plain causal mask see every key."""
        left, right = self.window
        if self.real is None or self.starts is not None or right != 0 or 0 <= left < self.keys - 1:
            return None
        after = self.real[:, -self.queries :].flip(1).cumsum(1).flip(1) == 0
        if not after.any():
            return None
        q_starts = torch.nn.functional.pad(after.sum(1).cumsum(0), (1, 0))
        return replace(self.packing, q_starts=q_starts, q_rows=after.flatten().nonzero()[:, 0])


def _as_a_tensor_does(name: str) -> Callable[..., Any]:
    return lambda mask, *others: getattr(mask.as_tensor(), name)(*others)


for _name in "add radd sub rsub mul rmul truediv neg lt le gt ge getitem setitem".split():  # noqa: SIM905
    setattr(Mask, f"__{_name}__", _as_a_tensor_does(f"__{_name}__"))
