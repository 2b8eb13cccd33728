"""Turns a pattern into calls whose outputs add up to its attention.

Some GPUs' fast kernels take offsets and pages, but no mask, and all skip more work with those.
Whether offsets can say what a mask does depends on its values, which only the device knows. So a
call of each kind is made, and the device empties the one that isn't needed.
"""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from .._ops.attention import onnx
from ._pattern import NO_WINDOW, Pattern

Call = dict[str, Any]
# Where sequences can't be counted, there is room for one in this many tokens. Room that isn't used
# costs a tile of work each, and makes the kernels take the sequences for short ones.
_TOKENS_PER_SEQUENCE = 128


def is_traced(tensor: Tensor) -> bool:
    """Whether it has no values, or what is done with them is recorded for other values."""
    if torch.compiler.is_compiling() or type(tensor) is not Tensor or tensor.is_meta:
        return True
    return tensor.is_cuda and torch.cuda.is_current_stream_capturing()


def is_fast_with_masks(device: Any) -> bool:
    """Sinks go with them."""
    kind = torch.device(device).type
    if kind == "cuda" and not torch.version.hip:
        return bool(torch.cuda.get_device_properties(device).major >= 8)
    return kind == "cpu"


def calls(pattern: Pattern, pageable_heads: int) -> list[Call]:
    """`pageable_heads` is the number of KV heads, or 0 if the decode kernel can't serve."""
    if pattern.is_window() or onnx.is_exporting():
        return [pattern.options()]
    takes_masks = is_fast_with_masks(pattern.device)
    if pattern.has_labels() and not (pattern.is_guess and takes_masks):
        return _by_labels(pattern)
    if pattern.queries == 1 and pattern.rule is None and pageable_heads:
        real = pattern.real
        assert real is not None
        # Pages spare a GPU the unused part of a static cache, and cost a graph no time on the host.
        if not takes_masks or (real.is_cuda and is_traced(real)):
            return [_pages(real, pageable_heads)]
    if takes_masks or pattern.measure is not None:
        return [pattern.options()]
    rows = torch.arange(pattern.batch + 1, device=pattern.device)
    return _either(pattern, *_runs(pattern, rows * pattern.queries, rows * pattern.keys))


def _pages(real: Tensor, heads: int) -> Call:
    """Each head of each row as a sequence, whose pages are its single keys that aren't hidden."""
    batch, keys = real.shape
    seen = real.cumsum(1)
    wanted = torch.arange(1, keys + 1, device=real.device).repeat(batch, 1)
    firsts = torch.arange(batch * heads, device=real.device).view(batch, heads, 1) * keys
    table = (torch.searchsorted(seen, wanted)[:, None] + firsts).flatten(0, 1)
    return {"block_table": table, "cache_seqlens": seen[:, -1:].expand(-1, heads).flatten()}


def _by_labels(pattern: Pattern) -> list[Call]:
    """Takes each run of places with the same labels for a sequence."""
    steps = torch.stack([label.diff().long() for label in pattern.all_labels()])
    starts = pad((steps != 0).any(0), (1, 0), value=True)
    # No two runs have the same labels if a label falls only where one that never does rises.
    rises = ((steps > 0) & (steps >= 0).flatten(1).all(1)[:, None, None]).any(0)
    fits = ((steps >= 0) | rises).all()
    if pattern.measure is not None:
        fits = fits & ((pattern.measure.diff() == 1) | starts[:, 1:]).all()

    numbers = starts.flatten().cumsum(0)
    if is_traced(numbers):
        count = pattern.batch + pattern.offsets + numbers.shape[0] // _TOKENS_PER_SEQUENCE
        fits = fits & (numbers[-1] <= count)
    else:
        count = int(numbers[-1])
        if count == pattern.batch:
            return calls(replace(pattern, labels=(), told=None), 0)
    cuts = torch.searchsorted(numbers, torch.arange(1, count + 2, device=pattern.device))
    fast, has_runs = _runs(pattern, cuts, cuts)
    if is_traced(numbers):
        return _either(pattern, fast, fits & has_runs)
    return fast if fits & has_runs else [pattern.options()]


def _runs(pattern: Pattern, q_cuts: Tensor, k_cuts: Tensor) -> tuple[list[Call], Tensor]:
    """Calls for the sequences between these cuts, and whether they do what the pattern says.

    That needs each sequence's tokens to be one run, with any padding before and after.
    """
    fits = torch.ones((), dtype=torch.bool, device=pattern.device)
    if pattern.is_guess:
        fits = (pattern.guessed() == pattern.options()["mask"]).all()
    real = pattern.real
    if pattern.used is not None:
        in_use = torch.arange(pattern.keys, device=pattern.device) < pattern.used
        real = in_use.expand(pattern.batch, -1) if real is None else real & in_use
    if real is None:
        return [{"cu_seqlens_q": q_cuts, "cu_seqlens_k": k_cuts, "window": pattern.window}], fits

    seen = pad(real.flatten().cumsum(0), (1, 0))
    before, after = seen[k_cuts[:-1]], seen[k_cuts[1:]]
    is_empty = before == after
    first = torch.where(is_empty, k_cuts[:-1], torch.searchsorted(seen, before, right=True) - 1)
    end = torch.where(is_empty, first, torch.searchsorted(seen, after))
    fits = fits & (end - first == after - before).all()

    def call(q_first: Tensor, q_end: Tensor, window: Any) -> Call:
        """The gaps are sequences too: first of queries with no keys, and then the reverse."""
        q_next = torch.cat([q_first[1:], q_end[-1:]])
        return {
            "cu_seqlens_q": torch.stack([q_first, q_end, q_next], 1).flatten()[:-1],
            "cu_seqlens_k": torch.stack([first, end, end], 1).flatten()[:-1],
            "window": window,
        }

    if pattern.window == NO_WINDOW:
        return [call(q_cuts[:-1], q_cuts[1:], NO_WINDOW)], fits
    if pattern.queries != pattern.keys or pattern.used is not None:
        # The last query must stand at the last token.
        used = pattern.keys if pattern.used is None else pattern.used
        fits = fits & (is_empty | (end == k_cuts[:-1] + used)).all()
        return [call(q_cuts[:-1], q_cuts[1:], pattern.window)], fits
    if pattern.window != (None, 0):
        return [call(first, end, pattern.window)], fits
    # Generation, and a loss with no labels left out, read the padding on the right too.
    return [call(first, end, pattern.window), call(end, q_cuts[1:], NO_WINDOW)], fits


def _either(pattern: Pattern, fast: list[Call], fits: Tensor) -> list[Call]:
    slow = pattern.options()
    used = pattern.keys if slow.get("seqused_k") is None else slow["seqused_k"]
    is_needed = (~fits).expand(pattern.batch)
    slow.update(seqused_q=is_needed * pattern.queries, seqused_k=is_needed * used)
    names = "cu_seqlens_q", "cu_seqlens_k"
    return [{**call, **{name: call[name] * fits for name in names}} for call in fast] + [slow]
