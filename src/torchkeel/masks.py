"""Block masks: which keys each query sees, in a form that lets the kernels skip the hidden ones."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ._ops.attention import patterns

__all__ = ["BlockMask", "block_mask"]


@dataclass(frozen=True, eq=False, repr=False)
class BlockMask:
    """What `block_mask` makes, for the `mask` of `attention`. Its fields are not public."""

    blocks: Tensor
    patterns: Tensor
    span: Tensor

    @property
    def shape(self) -> torch.Size:
        """`[batch, heads, queries, keys]`, with 1 for a batch or heads that broadcast."""
        return torch.Size((*self.blocks.shape[:2], *self.span.shape[:2]))

    @property
    def device(self) -> torch.device:
        return self.blocks.device

    def to(self, device: torch.device | str | int) -> "BlockMask":
        """The same mask on another device."""
        device = torch.device(device)
        return BlockMask(self.blocks.to(device), self.patterns.to(device), self.span.to(device))

    @staticmethod
    def from_flex(mask: Any, batch: int = 1, heads: int = 1) -> "BlockMask":
        """Converts FlexAttention's `BlockMask`, as its `mask_mod` stands now.

        `attention` does so at each call that is given one, which waits for a GPU. `batch` and
        `heads` matter only if `mask` broadcasts over one of them and its `mask_mod` doesn't.
        """
        if not patterns.is_flex(mask):
            found = type(mask).__name__
            raise TypeError(f"from_flex: mask must be FlexAttention's BlockMask, found {found}.")
        return BlockMask(*patterns.of_flex(mask, batch, heads))

    def __repr__(self) -> str:
        return f"BlockMask(shape={list(self.shape)}, device={self.device})"


torch.export.register_dataclass(BlockMask, serialized_type_name="torchkeel.BlockMask")
torch.serialization.add_safe_globals([BlockMask])


def block_mask(
    rule: patterns.Rule,
    batch: int | None,
    heads: int | None,
    queries: int,
    keys: int,
    *,
    device: torch.device | str | int | None = None,
) -> BlockMask:
    """Asks `rule` about every pair of a query and a key, a few million at a time.

    Args:
        rule: FlexAttention's `mask_mod`. `rule(b, h, q_index, k_index)` takes four integer tensors
            of no dimensions, and says whether that query sees that key. The mask holds its answers,
            so make another when a tensor that it reads has changed.
        batch, heads: None where the rule doesn't depend on them. Heads are those of the queries.
        queries, keys: the lengths of a batch, or the most that a packed sequence may have.
        device: where to call the rule and keep the mask; by default, torch's default device.
    """
    if not callable(rule):
        raise TypeError(
            f"block_mask: rule must be a function of (b, h, q_index, k_index), found "
            f"{type(rule).__name__}. A tensor can be passed to attention as it is."
        )
    shape = 1 if batch is None else batch, 1 if heads is None else heads, queries, keys
    for name, size in zip(("batch", "heads", "queries", "keys"), shape, strict=True):
        if not hasattr(size, "__index__") or size < 0:
            raise ValueError(
                f"block_mask: {name} must be a whole number from 0 on, found {size!r}."
            )
    place = torch.get_default_device() if device is None else torch.device(device)
    return BlockMask(*patterns.of_rule(rule, place, *map(int, shape)))
