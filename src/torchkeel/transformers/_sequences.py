"""Packed sequences that a layer is told of beside its mask, by offsets or by positions."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from ._keywords import refuse
from ._pattern import Pattern
from ._plan import Call, is_traced


def by_positions(pattern: Pattern, positions: Tensor) -> Pattern:
    """transformers finds these itself, and puts them in the mask, unless the model has a cache."""
    is_whole = positions.shape[1:] == (pattern.keys,) and pattern.keys == pattern.queries
    is_packed = any(size == 0 for _, size in pattern.labels)
    if pattern.window[1] != 0 or pattern.is_guess or is_packed or not is_whole:
        return pattern
    positions = positions.to(pattern.device)
    restarts = pad(positions.diff() <= 0, (1, 0)) & (positions <= positions[:, :1])
    return pattern.split(restarts.expand(pattern.batch, -1))


def as_they_are(pattern: Pattern, q_starts: Tensor, k_starts: Tensor) -> Call:
    """For a pattern that is only a window. Offsets count places through the rows in turn."""
    queries, keys = pattern.batch * pattern.queries, pattern.batch * pattern.keys
    q_end, k_end = _end("cu_seq_lens_q", q_starts), _end("cu_seq_lens_k", k_starts)
    fits = (q_end == queries) & (k_end == keys)
    # A decoder's last tokens may be filler. Other layers get offsets that were meant for a decoder.
    if pattern.window[1] == 0 and queries == keys:
        fits = (q_end == k_end) & (q_end <= queries)
    _require_fit(fits & (q_starts.shape == k_starts.shape), pattern, q_end, k_end)
    return {
        "cu_seqlens_q": pad(q_starts, (0, 1), value=queries),
        "cu_seqlens_k": pad(k_starts, (0, 1), value=keys),
        "window": pattern.window,
    }


def by_offsets(pattern: Pattern, q_starts: Tensor, k_starts: Tensor) -> Pattern:
    """Offsets count places through the rows in turn, or else the tokens that aren't padding."""
    q_end, k_end = _end("cu_seq_lens_q", q_starts), _end("cu_seq_lens_k", k_starts)
    total = pattern.batch * pattern.keys
    is_square = pattern.queries == pattern.keys and q_starts.shape == k_starts.shape
    fits = (q_end <= total) & ((q_starts == k_starts).all() if is_square else False)
    _require_fit(fits, pattern, q_end, k_end)

    places = k_starts.to(pattern.device, torch.int64)
    real = torch.ones(total, dtype=torch.bool, device=pattern.device)
    real = real if pattern.real is None else pattern.real.flatten()
    seen = pad(real.cumsum(0), (1, 0))
    places = torch.where(places[-1] == seen[-1], torch.searchsorted(seen, places), places)
    if pattern.window[1] != 0:
        _require_fit(seen[places].max() == seen[-1], pattern, q_end, k_end)
    listed = seen[places]
    rows = seen[: total : pattern.keys]
    _require(
        ((rows[:, None] == listed).any(1) | (rows > listed[-1])).all(),
        refuse("a sequence of cu_seq_lens_q that runs on from one row into the next"),
    )
    starts = torch.zeros_like(seen, dtype=torch.bool).index_fill(0, places, True)
    return pattern.split(starts[:-1].view(pattern.batch, -1), places.shape[0])


def _end(name: str, starts: Tensor) -> Tensor:
    error = ValueError(f"{name} must be one row of offsets that start at 0 and never fall.")
    if starts.dim() != 1 or starts.numel() == 0:
        raise error
    _require((starts[0] == 0) & (starts.diff() >= 0).all(), error)
    return starts[-1]


def _require_fit(fits: Tensor, pattern: Pattern, q_end: Tensor, k_end: Tensor) -> None:
    found = "that don't fit the layer's tokens"
    if _is_free_to_read(fits):
        queries, keys = pattern.batch * pattern.queries, pattern.batch * pattern.keys
        found = f"that end at {q_end} and {k_end}, in a layer of {queries} queries and {keys} keys"
    _require(fits, refuse(f"cu_seq_lens_q and cu_seq_lens_k {found}"))


def _require(holds: Tensor, error: Exception) -> None:
    """On a GPU or in a graph, the device stops the program, as it does for torch's bad indices."""
    if not _is_free_to_read(holds):
        torch._assert_async(holds, error.args[0])
    elif not holds:
        raise error


def _is_free_to_read(tensor: Tensor) -> bool:
    return tensor.is_cpu and not is_traced(tensor)
