"""What a transformers mask says, in terms of windows and sequences instead of a square of flags."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NoReturn

import torch
from torch import Tensor

from .._core.native import UnsupportedError

NO_WINDOW = (-1, -1)
_COMPUTES = "a model that computes with its mask, outside the attention interface"


def refuse(what: str, kind: type[UnsupportedError] = UnsupportedError) -> UnsupportedError:
    return kind(
        f'torchkeel attention can\'t honour {what}. Use attn_implementation="eager" for it.'
    )


class _NoTensorError(UnsupportedError, AttributeError):
    """An AttributeError too, so that `hasattr` still answers."""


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

    def to(self, *args: Any, **options: Any) -> "Mask":
        def move(flags: Tensor | None) -> Tensor | None:
            return None if flags is None else flags.to(*args, **options).bool()

        return replace(
            self, real=move(self.real), sequences=move(self.sequences), chunks=move(self.chunks)
        )

    def _used_as_a_tensor(self, *_: object, **__: object) -> NoReturn:
        raise refuse(_COMPUTES)

    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = _used_as_a_tensor
    __truediv__ = __neg__ = __invert__ = __and__ = __rand__ = __or__ = __ror__ = _used_as_a_tensor
    __lt__ = __le__ = __gt__ = __ge__ = __getitem__ = __setitem__ = _used_as_a_tensor
    __hash__ = object.__hash__

    def __eq__(self, other: object) -> bool:
        if isinstance(other, (int, float, Tensor)):  # a plain False would pass for an answer
            raise refuse(_COMPUTES)
        return self is other

    @classmethod
    def __torch_function__(cls, *_: object, **__: object) -> NoReturn:
        raise refuse(_COMPUTES)

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(f"'Mask' object has no attribute {name!r}")
        raise refuse(f"{_COMPUTES} (it reads `{name}`)", _NoTensorError)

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
            raise refuse(
                "a sliding window across padding that lies between tokens; pad on the left"
            )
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
