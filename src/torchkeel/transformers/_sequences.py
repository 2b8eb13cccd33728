"""Packed sequences that a layer is told of beside its mask, by offsets or by positions."""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ._mask import Mask, Packing, refuse


def with_sequences(mask: Mask, keywords: dict[str, Any]) -> Mask | Packing:
    """The mask and the sequences together. A Packing holds all that there is but the window."""
    q_starts, k_starts = keywords.get("cu_seq_lens_q"), keywords.get("cu_seq_lens_k")
    if q_starts is not None and k_starts is not None:
        return _once(_by_offsets, mask, q_starts, k_starts)
    if q_starts is not None or k_starts is not None:
        raise refuse("one of cu_seq_lens_q and cu_seq_lens_k without the other")
    positions = keywords.get("position_ids")
    if mask.queries > 1 and mask.is_unmasked and isinstance(positions, Tensor):
        return _once(_by_positions, mask, positions)
    return mask


def _once(
    read: Callable[..., Mask | Packing | None], mask: Mask, *tensors: Tensor
) -> Mask | Packing:
    """Reading costs host syncs, so layers that are given the same tensors share the result."""
    if mask.told is None or not all(map(operator.is_, mask.told[0], tensors)):
        mask.told = tensors, read(mask, *tensors)
    return mask.told[1] or mask


def _by_positions(mask: Mask, positions: Tensor) -> Mask | None:
    """transformers finds these itself, and puts them in the mask, unless the model has a cache."""
    is_whole = positions.shape[1:] == (mask.keys,) == (mask.queries,)
    if mask.window[1] != 0 or mask.sequences is not None or not is_whole:
        return None
    falls = positions.diff(prepend=positions[:, :1] - 1) <= 0
    restarts = falls & (positions <= positions[:, :1])
    return mask.split(restarts.expand(mask.batch, -1)) if restarts.any() else None


def _by_offsets(mask: Mask, q_starts: Tensor, k_starts: Tensor) -> Mask | Packing:
    """Offsets count places through the rows in turn, or else the tokens that aren't padding."""
    q_list, k_list = _checked("cu_seq_lens_q", q_starts), _checked("cu_seq_lens_k", k_starts)
    queries, keys = mask.batch * mask.queries, mask.batch * mask.keys
    is_plain = mask.real is None and mask.sequences is None and not mask.chunk_size
    is_whole = len(q_list) == len(k_list) and (q_list[-1], k_list[-1]) == (queries, keys)
    if is_plain and is_whole:
        return Packing(q_starts, k_starts)

    found = f"cu_seq_lens_q and cu_seq_lens_k that end at {q_list[-1]} and {k_list[-1]}"
    misfit = f"{found}, in a layer of {queries} queries and {keys} keys"
    if q_list != k_list or queries != keys or q_list[-1] > queries:
        raise refuse(misfit + ("" if is_plain else " with padding, chunks or packed positions"))
    places = k_starts.long()
    if mask.real is not None:
        places, rows = places.to(mask.real.device), mask.real.flatten().nonzero()[:, 0]
        if k_list[-1] == len(rows):
            places = torch.nn.functional.pad(rows + 1, (1, 0))[places]  # just past each last token
    ends = torch.zeros(keys + 1, dtype=torch.bool, device=places.device).index_fill_(0, places, 1)
    real = torch.ones_like(ends[1:]) if mask.real is None else mask.real.flatten()
    # A decoder's last tokens may be filler. Other layers get offsets that were meant for a decoder.
    if mask.window[1] != 0 and real[places[-1] :].any():
        raise refuse(misfit)
    listed = real[: places[-1]].nonzero()[:, 0]
    if (((listed // mask.keys).diff() > 0) & (ends.cumsum(0)[listed].diff() == 0)).any():
        raise refuse("a sequence of cu_seq_lens_q that runs on from one row into the next")
    return mask.split(ends[:-1].view(mask.batch, -1))


def _checked(name: str, starts: Tensor) -> list[int]:
    listed: list[int] = starts.flatten().tolist()
    if starts.dim() != 1 or listed[:1] != [0] or listed != sorted(listed):
        raise ValueError(
            f"{name} must be one row of offsets that start at 0 and never fall, found {starts}."
        )
    return listed
