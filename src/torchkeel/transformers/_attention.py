"""The function that a transformers layer calls for its attention."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from .. import attend
from ..flash_attn import flash_attn_func, flash_attn_varlen_func, flash_attn_with_kvcache
from ._keywords import check_keywords
from ._mask import NO_WINDOW, Mask, NeedsEveryPairError, Packing, refuse
from ._sequences import with_sequences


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
    position_bias: Tensor | None = None,
    **more: Any,
) -> tuple[Tensor, None]:
    """Takes `[batch, heads, length, head size]`, and gives `[batch, length, heads, head size]`."""
    check_keywords(module, more)
    q, k, v = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
    dropout = dropout if module.training else 0.0
    try:
        if position_bias is not None:
            raise NeedsEveryPairError("a position bias")
        return _by_sequences(
            module, q, k, v, attention_mask, dropout, scaling, softcap, s_aux, more
        )
    except NeedsEveryPairError as error:
        if more.get("cu_seq_lens_q") is not None or more.get("cu_seq_lens_k") is not None:
            raise refuse(f"cu_seq_lens_q together with {error}") from None
    options = _by_pairs(module, q, k, attention_mask, position_bias, more)
    options.update(sinks=s_aux, scale=scaling, softcap=softcap, dropout=dropout)
    return attend.attention(q, k, v, **options), None


def _by_pairs(
    module: torch.nn.Module,
    q: Tensor,
    k: Tensor,
    given: Mask | Tensor | None,
    bias: Tensor | None,
    more: dict[str, Any],
) -> dict[str, Any]:
    """The options of `attention` that say what a dense mask and a position bias do."""
    options: dict[str, Any] = {}
    if given is None:
        options["window"] = [None if n < 0 else n for n in _declared_window(module, more)]
    elif isinstance(given, Mask):
        assert given.dense
        split = with_sequences(given, more)
        if isinstance(split, Mask) and split is not given and split.starts is not None:
            numbers = split.starts.cumsum(1)[:, None]
            options["mask"] = numbers[..., None] == numbers[..., None, :]
        given = given.dense.tensor.to(q.device)
    if isinstance(given, Tensor):
        given = given[..., : k.shape[1]]
        if given.dtype == torch.bool:
            options["mask"] = given
        else:
            bias = given if bias is None else bias + given
    if bias is not None:
        options["bias"] = bias if bias.dtype == q.dtype else bias.to(torch.float32)
    return options


def _by_sequences(
    module: torch.nn.Module,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attention_mask: Mask | Tensor | None,
    dropout: float,
    scaling: float | None,
    softcap: float | None,
    s_aux: Tensor | None,
    more: dict[str, Any],
) -> tuple[Tensor, None]:
    """Without a dense mask, which the GPUs' fast kernels don't take."""
    given = _mask_for(module, attention_mask, q, k, more)
    if given.keys < k.shape[1]:
        k, v = k[:, : given.keys], v[:, : given.keys]

    size, value_size = q.shape[-1], v.shape[-1]
    scale = size**-0.5 if scaling is None else scaling
    if value_size != size:
        size = max(value_size, size)
        q, k, v = (torch.nn.functional.pad(t, (0, size - t.shape[-1])) for t in (q, k, v))
    options: dict[str, Any] = {
        "softmax_scale": scale,
        "window_size": given.window,
        "softcap": softcap or 0.0,
    }

    trains = dropout > 0 or (torch.is_grad_enabled() and any(t.requires_grad for t in (q, k, v)))
    mask = with_sequences(given, more)
    if isinstance(mask, Packing):
        out, lse = _packed(q, k, v, mask, dropout, options)
    elif mask.real is None and mask.starts is None:
        out, lse, _ = flash_attn_func(q, k, v, dropout, return_attn_probs=True, **options)
    elif not trains and mask.left_padding is not None and k.dtype == v.dtype:
        options.update(cache_leftpad=mask.left_padding, return_softmax_lse=True)
        out, lse = flash_attn_with_kvcache(q, k, v, **options)
    else:
        out, lse = _packed(q, k, v, mask.packing, dropout, options)
        if mask.trailing:  # generation, and a loss with no labels left out, read these places too
            rest = _packed(q, k, v, mask.trailing, dropout, {**options, "window_size": NO_WINDOW})
            out, lse = out + rest[0], lse + rest[1]

    if s_aux is not None:  # a sink is one more key, whose value is 0
        out = (out * torch.sigmoid(lse.mT - s_aux)[..., None]).to(out.dtype)
    return out[..., :value_size].contiguous() if value_size < size else out, None


def _mask_for(
    module: torch.nn.Module, given: Mask | Tensor | None, q: Tensor, k: Tensor, more: dict[str, Any]
) -> Mask:
    batch, queries, keys = len(q), q.shape[1], k.shape[1]
    if given is None:
        return Mask(batch, queries, keys, keys, _declared_window(module, more), is_unmasked=True)
    if not isinstance(given, Mask) or (given.dense and given.dense.is_in_use):
        raise NeedsEveryPairError("a dense mask")
    if (given.batch, given.queries, given.stored) == (batch, queries, keys):
        return given
    if given.real is None and given.starts is None:  # all rows are alike
        if (given.queries, given.stored) == (queries, keys):
            return replace(given, batch=batch)
        if given.window == NO_WINDOW:
            return Mask(batch, queries, keys, keys)
    elif (given.batch, given.queries, given.stored, given.window) == (batch, 1, keys, NO_WINDOW):
        return replace(given, queries=queries)
    raise NeedsEveryPairError("a mask of other tokens than the layer's")


def _declared_window(module: torch.nn.Module, more: dict[str, Any]) -> tuple[int, int]:
    """What a layer with no mask says of itself. One that says nothing sees every key."""
    causal, width = more.get("is_causal"), more.get("sliding_window") or 0
    causal = getattr(module, "is_causal", False) if causal is None else causal
    if not isinstance(width, int):
        raise refuse(f"sliding_window={width!r} without a mask")
    return width - 1, 0 if causal else width - 1


def _packed(
    q: Tensor, k: Tensor, v: Tensor, packing: Packing, dropout: float, options: dict[str, Any]
) -> tuple[Tensor, Tensor]:
    """Leaves the padding out. Its queries get an output of 0."""

    def gather(tensor: Tensor, rows: Tensor | None) -> Tensor:
        return tensor.flatten(0, 1) if rows is None else tensor.flatten(0, 1).index_select(0, rows)

    def scatter(tensor: Tensor) -> Tensor:
        if packing.q_rows is not None:
            whole = tensor.new_zeros(q.shape[0] * q.shape[1], *tensor.shape[1:])
            tensor = whole.index_copy(0, packing.q_rows, tensor)
        return tensor.reshape(*q.shape[:2], *tensor.shape[1:])

    inputs = gather(q, packing.q_rows), gather(k, packing.k_rows), gather(v, packing.k_rows)
    arguments = *inputs, packing.q_starts, packing.k_starts, q.shape[1], k.shape[1], dropout
    out, lse, _ = flash_attn_varlen_func(*arguments, return_attn_probs=True, **options)
    return scatter(out), scatter(lse.T).mT
