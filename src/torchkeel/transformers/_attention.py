"""The function that a transformers layer calls for its attention."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from .. import attend
from .._core import modes
from ..flash_attn import flash_attn_with_kvcache
from . import _batching, _plan, _quirks, _sequences, _sparse
from ._keywords import check_keywords, refuse
from ._mask import Mask
from ._pattern import NO_WINDOW, Pattern, Window, both
from ._plan import Call
from ._repeat import Repeat


def attention(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Mask | Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    sinks: Tensor | None = None,
    position_bias: Tensor | None = None,
    **more: Any,
) -> tuple[Tensor, None]:
    """Takes `[batch, heads, length, head size]`, and gives `[batch, length, heads, head size]`.

    `s_aux` has a sink for each head, and `sinks` is `[batch, heads, queries, 1]`.
    """
    dropout = dropout if module.training else 0.0
    has_changes = softcap is not None or s_aux is not None or sinks is not None
    # The mask, if it alone decides the call, and that is not being traced.
    shared = None
    if not (is_compiling() or dropout or has_changes) and position_bias is None:  # noqa: SIM102
        if type(attention_mask) is Mask and (scaling is None or type(scaling) is float):
            shared = attention_mask if attention_mask.dense is None else None
    if shared is not None and shared.repeat is not None:
        repeated = shared.repeat(query, key, value, scaling, more)
        if repeated is not None:
            return repeated, None

    check_keywords(module, more)
    narrowed = _sparse.narrowed(module, query, key, attention_mask, more)
    if more.get("write_index") is not None:
        if position_bias is not None or narrowed is not attention_mask:
            raise refuse("a position bias or sparse indices in continuous batching")
        key, value, call = _batching.prepare(module, key, value, more)
        calls = [call]
    else:
        mask, dense = _fitted(module, narrowed, query, key, more)
        if dense is None and position_bias is None:
            trains = dropout > 0 or modes.needs_gradient((query, key, value, s_aux, sinks))
            can_page = not trains and key.dtype == value.dtype
            calls = _planned(module, mask, more, key.shape[1] if can_page else 0)
            is_one = mask is shared and len(calls) == 1 and not trains
            if is_one and Repeat.can_make(calls[0], query):
                mask.repeat = Repeat(calls[0], query, key, more)
                if (first := mask.repeat(query, key, value, scaling, more)) is not None:
                    return first, None
        else:
            calls = [_masked(_told(mask, more), query, dense, position_bias)]

    if sinks is not None or s_aux is not None:
        sinks = s_aux if sinks is None else sinks[..., 0].mT
    scoring = scaling, softcap, dropout
    out = _run(calls[0], query, key, value, scoring, sinks)
    for call in calls[1:]:
        out = out + _run(call, query, key, value, scoring, sinks)
    return out, None


def _fitted(
    module: torch.nn.Module,
    given: Mask | Tensor | None,
    query: Tensor,
    key: Tensor,
    more: dict[str, Any],
) -> tuple[Mask, Tensor | None]:
    """A mask of the layer's own sizes, and any dense one that counts too."""
    batch, queries, keys = query.shape[0], query.shape[2], key.shape[2]
    if isinstance(given, Mask) and given.dense is None:
        pattern = given.pattern
        if (pattern.batch, pattern.queries, pattern.keys) == (batch, queries, keys):
            return given, None
    fitted, dense = Pattern(batch, queries, keys, query.device), None
    if given is None:
        fitted.window = _declared_window(module, more)
    elif not isinstance(given, Mask):
        dense = given
    elif given.dense is not None:
        dense = given.dense
    elif pattern.is_window() and (pattern.queries, pattern.keys) == (queries, keys):
        fitted.window = pattern.window
    elif not (pattern.is_window() and pattern.window == NO_WINDOW):
        is_padding = pattern.window == NO_WINDOW and replace(pattern, real=None).is_window()
        if is_padding and (pattern.batch, pattern.keys) == (batch, keys):
            fitted.real, fitted.device = pattern.real, pattern.device
        else:
            dense = given.flags()
    return Mask(fitted, query.dtype, given is None), None if dense is None else dense[..., :keys]


def _declared_window(module: torch.nn.Module, more: dict[str, Any]) -> Window:
    """What a layer with no mask says of itself. One that says nothing sees every key."""
    causal, width = more.get("is_causal"), more.get("sliding_window") or 0
    if causal is None and type(module).__name__ not in _quirks.NOT_CAUSAL:
        causal = getattr(module, "is_causal", False)
    if not isinstance(width, int):
        raise refuse(f"sliding_window={width!r} without a mask")
    reach = width - 1 if width else None
    return reach, 0 if causal else reach


def _offsets(more: dict[str, Any]) -> tuple[Tensor, Tensor] | None:
    q_starts, k_starts = more.get("cu_seq_lens_q"), more.get("cu_seq_lens_k")
    if q_starts is not None and k_starts is not None:
        return q_starts, k_starts
    if q_starts is not None or k_starts is not None:
        raise refuse("one of cu_seq_lens_q and cu_seq_lens_k without the other")
    return None


def _told(mask: Mask, more: dict[str, Any]) -> Pattern:
    """The mask's pattern, with the sequences that the keywords tell of."""
    offsets, positions = _offsets(more), more.get("position_ids")
    if offsets is not None:
        return _sequences.by_offsets(mask.pattern, *offsets)
    if mask.pattern.queries > 1 and mask.is_unmasked and isinstance(positions, Tensor):
        return _sequences.by_positions(mask.pattern, positions)
    return mask.pattern


def _planned(module: torch.nn.Module, mask: Mask, more: dict[str, Any], heads: int) -> list[Call]:
    """Layers that ask the same of a mask share one plan."""
    asked = heads, more.get("cu_seq_lens_q"), more.get("cu_seq_lens_k"), more.get("position_ids")
    if mask.calls and all(a is b for a, b in zip(asked[1:], mask.asked[1:], strict=True)):  # noqa: SIM102
        if heads == mask.asked[0]:
            return mask.calls
    offsets = _offsets(more)
    if offsets is not None and mask.pattern.is_window():
        calls = [_sequences.as_they_are(mask.pattern, *offsets)]
    else:
        calls = _plan.calls(_told(mask, more), heads)
    # A compiled checkpoint may change nothing outside it.
    if not (module.training and is_compiling()):
        mask.asked, mask.calls = asked, calls
    return calls


def _masked(pattern: Pattern, query: Tensor, dense: Tensor | None, bias: Tensor | None) -> Call:
    call = {name: _beside(query, value) for name, value in pattern.options().items()}
    dense = _beside(query, dense)
    if dense is not None and dense.dtype == torch.bool:
        call["mask"] = both(call["mask"], dense)
    elif dense is not None:
        bias = dense if bias is None else bias + dense
    if bias is not None:
        call["bias"] = bias if bias.dtype == query.dtype else bias.to(torch.float32)
    return call


def _beside(query: Tensor, value: Any) -> Any:
    """A model's layers may lie on several devices."""
    is_elsewhere = isinstance(value, Tensor) and value.device != query.device
    return value.to(query.device) if is_elsewhere else value


def _run(
    call: Call, q: Tensor, k: Tensor, v: Tensor, scoring: tuple[Any, ...], sinks: Tensor | None
) -> Tensor:
    scale, softcap, dropout = scoring
    batch, heads, queries, size = q.shape
    call = {name: _beside(q, value) for name, value in call.items()}
    out: Tensor
    is_plain = sinks is not None and sinks.dim() == 1 and "block_table" not in call
    if is_plain and _plan.is_fast_with_masks(q.device):
        call["sinks"], sinks = sinks, None
    if "block_table" in call:
        q = q.reshape(batch * k.shape[1], 1, -1, size)
        k, v = k.reshape(-1, 1, 1, size), v.reshape(-1, 1, 1, v.shape[-1])
        out, lse = flash_attn_with_kvcache(
            q, k, v, softmax_scale=scale, softcap=softcap or 0.0, return_softmax_lse=True, **call
        )
    else:
        q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
        if "cu_seqlens_q" in call:
            q, k, v = q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1)
        call.update(scale=scale, softcap=softcap, dropout=dropout, return_lse=sinks is not None)
        found = attend.attention(q, k, v, **call)
        out, lse = (found, None) if sinks is None else found
    if out.shape[:-1] != (batch, queries, heads):
        out = out.view(batch, queries, heads, out.shape[-1])
    if sinks is None:
        return out
    # A sink is one more key, whose value is 0.
    lse = lse.mT.reshape(batch, queries, heads)
    return (out * torch.sigmoid(lse - sinks)[..., None]).to(out.dtype)
