"""Builds the three tensors of a block mask, which csrc/common/attention/masks.h describes."""

import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.nn import functional

from ..._core.native import UnsupportedError

Rule = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]
Tensors = tuple[Tensor, Tensor, Tensor]

BLOCK = 128
# The numbers of the first two patterns, and the least of any other.
_NONE, _ALL, _SOME = 0, 1, 2


def of_rule(
    rule: Rule, device: torch.device, batch: int, heads: int, queries: int, keys: int
) -> Tensors:
    down, across = _blocks_in(queries), _blocks_in(keys)
    blocks = torch.zeros(batch, heads, down, across, dtype=torch.int32, device=device)
    budget = max(_blocks_at_once(device) // max(batch * heads, 1), 1)
    wide = max(min(across, budget), 1)
    high = budget // wide
    # Patterns go straight into one tensor. A small one from each turn would keep malloc from
    # reusing the memory of that turn's large ones.
    patterns, count = _first_patterns(device), _SOME
    for top, left in itertools.product(range(0, down, high), range(0, across, wide)):
        into = blocks[:, :, top : top + high, left : left + wide]
        if not into.numel():
            break

        def moved(
            b: Tensor, h: Tensor, q: Tensor, k: Tensor, top: int = top, left: int = left
        ) -> Tensor:
            return rule(b, h, _place(top, q, queries), _place(left, k, keys))

        rows, cols = into.shape[2:]
        seen = _ask(moved, batch, heads, rows * BLOCK, cols * BLOCK, device)
        seen = seen[tuple(slice(None if stride else 1) for stride in seen.stride()[:2])]
        squares = seen.view(torch.uint8).view(*seen.shape[:2], rows, BLOCK, cols, BLOCK)
        numbers = squares.amin(3).amin(4).int()
        mixed = numbers != squares.amax(3).amax(4)
        distinct, which = _distinct(_packed(squares.transpose(3, 4)[mixed]))
        numbers[mixed] = which + count
        into.copy_(numbers)
        if count + len(distinct) > len(patterns):
            patterns = functional.pad(patterns, (0, 0, 0, 0, 0, count + len(distinct)))
        patterns[count : count + len(distinct)] = distinct
        count += len(distinct)
    distinct, which = _distinct(patterns[_SOME:count])
    patterns = torch.cat([patterns[:_SOME], distinct])
    blocks = torch.cat([which.new_tensor([_NONE, _ALL]), which + _SOME])[blocks]
    return blocks, patterns, blocks.new_empty(queries, keys, 0)


def is_flex(mask: object) -> bool:
    return hasattr(mask, "kv_indices") and hasattr(mask, "mask_mod")


def of_flex(mask: Any, batch: int, heads: int) -> Tensors:
    """As FlexAttention does, this asks `mask_mod` only about the blocks listed as mixed."""
    (queries, keys), (high, wide), device = (
        mask.seq_lengths,
        mask.BLOCK_SIZE,
        mask.kv_indices.device,
    )
    if mask.kv_indices.is_cuda and not is_compiling() and torch.cuda.is_current_stream_capturing():
        raise UnsupportedError(
            "attention: a CUDA graph can't hold the conversion of FlexAttention's BlockMask. "
            "Call torchkeel.BlockMask.from_flex(mask) before the capture, and pass that."
        )
    theirs = _listed(mask)
    if not theirs.numel() * batch:
        return of_rule(mask.mask_mod, device, batch, heads, queries, keys)
    # vmap gives a stride of 0 to what a rule ignores.
    varies = _ask(mask.mask_mod, batch, heads, 1, 1, device).stride()
    sizes = [n if varies[i] and theirs.shape[i] == 1 else -1 for i, n in enumerate((batch, heads))]
    theirs = theirs.expand(*sizes, -1, -1)
    kinds = _regridded(_regridded(theirs, 2, high, queries), 3, wide, keys)
    mixed = kinds == _SOME

    def patterns_at(places: Tensor) -> Tensor:
        items, head_numbers, rows, cols = places.unbind(1)

        def within(n: Tensor, _: Tensor, q: Tensor, k: Tensor) -> Tensor:
            b, h = items[n], head_numbers[n]
            q, k = _place(rows[n], q, queries), _place(cols[n], k, keys)
            seen: Tensor = mask.mask_mod(b, h, q, k)
            if high % BLOCK == wide % BLOCK == 0:
                return seen
            kind = theirs[b, h, q // high, k // wide]
            return (kind == _ALL) | ((kind == _SOME) & seen)

        return _packed(_ask(within, places.shape[0], 1, BLOCK, BLOCK, device)[:, 0])

    # Two spare places spare vmap and the compiler the cases of none and one.
    places = functional.pad(mixed.nonzero(), (0, 0, _SOME, 0))
    if is_compiling():
        patterns = patterns_at(places)
    else:
        patterns = kinds.new_empty(len(places), BLOCK, BLOCK // 32, dtype=torch.int32)
        step = _blocks_at_once(device)
        for first in range(0, len(places), step):
            patterns[first : first + step] = patterns_at(places[first : first + step])
    patterns[:_SOME] = _first_patterns(device)
    numbers = mixed.flatten().cumsum(0, dtype=torch.int32).view_as(mixed) + (_SOME - 1)
    return numbers.where(mixed, kinds), patterns, numbers.new_empty(queries, keys, 0)


def _blocks_in(length: int, size: int = BLOCK) -> int:
    return (length + size - 1) // size


def _blocks_at_once(device: torch.device) -> int:
    """A rule's temporary tensors may take 8 bytes for each pair, and a GPU needs larger ones."""
    return 256 if device.type == "cpu" else 2048


def _place(block: Any, offset: Tensor, length: int) -> Tensor:
    """The last row stands in for those past it, which a rule may not be asked about."""
    position: Tensor = offset + block * BLOCK
    return position.clamp(max=length - 1)


def _ask(
    rule: Rule, batch: int, heads: int, queries: int, keys: int, device: torch.device
) -> Tensor:
    # Importing it takes over a second.
    from torch.nn.attention.flex_attention import create_mask

    seen = create_mask(lambda b, h, q, k: rule(b, h, q, k), batch, heads, queries, keys, device)
    if seen.dtype != torch.bool or seen.dim() != 4:
        raise TypeError(
            f"a mask's rule must give one bool, found {seen.dtype} "
            f"{list(seen.shape[4:])}. End it with a comparison, such as q_index >= k_index."
        )
    return seen


def _first_patterns(device: torch.device) -> Tensor:
    return (
        -torch.arange(2, dtype=torch.int32, device=device)
        .view(2, 1, 1)
        .expand(2, BLOCK, BLOCK // 32)
    )


def _packed(squares: Tensor) -> Tensor:
    """Bits from bytes of 0 or 1. The product moves those of eight into its highest byte."""
    eights = squares.to(torch.uint8).contiguous().view(torch.int64)
    return (eights * 0x0102040810204080 >> 56).to(torch.uint8).view(torch.int32)


def _distinct(patterns: Tensor) -> tuple[Tensor, Tensor]:
    """Each pattern once, and where each given one is among those."""
    if not len(patterns):
        return patterns, patterns.new_empty(0)
    distinct, which = torch.unique(patterns.view(torch.int64), dim=0, return_inverse=True)
    return distinct.view(torch.int32), which.int()


def _listed(mask: Any) -> Tensor:
    """`[batch, heads, rows, columns]`: how much of each of its own blocks the mask lets through."""
    down, across = map(_blocks_in, mask.seq_lengths, mask.BLOCK_SIZE)
    kinds = mask.kv_indices.new_zeros(*mask.kv_indices.shape[:-1], across + 1, dtype=torch.int32)
    for counts, columns, kind in (
        (mask.kv_num_blocks, mask.kv_indices, _SOME),
        (mask.full_kv_num_blocks, mask.full_kv_indices, _ALL),
    ):
        if counts is not None:
            counted = torch.arange(columns.shape[-1], device=columns.device) < counts[..., None]
            kinds = kinds.scatter(-1, columns.where(counted, across).clamp(max=across).long(), kind)
    listed: Tensor = kinds[(None,) * (4 - kinds.dim())][:, :, :down, :across]
    return listed


def _regridded(kinds: Tensor, dim: int, size: int, length: int) -> Tensor:
    """From blocks of `size` to ours, in one dimension."""
    if size == BLOCK:
        return kinds
    starts = torch.arange(0, length, BLOCK, device=kinds.device)[:, None]
    steps = torch.arange(_blocks_in(BLOCK, size) + 1, device=kinds.device)
    covered = (starts // size + steps).minimum(_place(0, starts + BLOCK - 1, length) // size)
    parts = torch.unflatten(kinds.index_select(dim, covered.flatten()), dim, covered.shape)
    least: Tensor = parts.amin(dim + 1)
    return least.where(least == parts.amax(dim + 1), _SOME)
