"""torch's `scaled_dot_product_attention`, with its signature, layout and meaning."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ._core import kernels, modes
from ._ops.attention import calls, quick
from ._ops.attention.operators import Extras

__all__ = ["scaled_dot_product_attention"]

_NAME = "scaled_dot_product_attention"


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """`softmax(query key' * scale + attn_mask) value`. Dimensions before the last two broadcast.

    Args:
        query: `[..., heads, queries, head size]`.
        key, value: `[..., heads, keys, head size]`. The head size of `value` may differ.
        attn_mask: broadcasts to `[..., heads, queries, keys]`. If it is bool, True is visible.
            Otherwise it is added to the scores, and has a gradient. It may also be torch's
            `causal_lower_right` or `causal_upper_left`.
        dropout_p: the share of weights to drop.
        is_causal: whether query `i` sees no key after key `i`.
        scale: by default `head size ** -0.5`.
        enable_gqa: whether `key` and `value` may have fewer heads, by a whole factor.

    Returns:
        `[..., heads, queries, head size of value]`, with 0 for a query that sees no key.
    """
    if type(dropout_p) is float and dropout_p == 0:
        limits = -1, 0 if is_causal else -1
        out = quick.attend(query, key, value, attn_mask, None, scale, limits, True, enable_gqa)
        if out is not None:
            return out
    if not (isinstance(query, Tensor) and isinstance(key, Tensor) and isinstance(value, Tensor)):
        calls.check_tensors(query=query, key=key, value=value)
    if query.is_nested or key.is_nested or value.is_nested:
        kernels.check_plain(_NAME, query, key, value)
    if modes.autocasts(query):
        query, key, value = modes.autocast_inputs(query, key, value)
    _check_inputs(query, key, value)
    if scale is not None and type(scale) is not float:
        calls.check_constant("scale", scale)
    top_left = is_causal
    if attn_mask is not None and type(attn_mask).__name__ == "CausalBias":
        top_left = _is_top_left(attn_mask, query, key, is_causal)
        attn_mask, is_causal = None, True
    scoring = scale, 0.0, -1, 0 if is_causal else -1

    def attend(q: Tensor, k: Tensor, v: Tensor, given: Tensor | None) -> Tensor:
        mask, bias = (given, None) if given is None or given.dtype == torch.bool else (None, given)
        # As in torch, the output of a contiguous query is contiguous.
        more = Extras(mask, bias=bias, top_left=top_left, heads_first=q.is_contiguous())
        dropout = 0.0 if dropout_p == 1 else dropout_p
        q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
        out, _ = calls.attend(q, k, v, (None, None, None), None, dropout, scoring, more, False)
        return out.transpose(1, 2) * 0 if dropout_p == 1 else out.transpose(1, 2)

    rank = max(query.dim(), key.dim(), value.dim())
    query, key, value = _broadcast(query, key, value, max(rank, 4), enable_gqa)
    if attn_mask is not None:
        _check_mask(attn_mask, query, (*query.shape[:-1], key.shape[-2])[-rank:])
    if query.shape[-1] == 0:  # every product is 0, as it is with a column of zeros
        query, key = functional.pad(query, (0, 1)), functional.pad(key, (0, 1))
    if 0 in (*query.shape[:-1], value.shape[-1]):
        out = _nothing(query, key, value, attn_mask)
    else:
        out = _by_batches(attend, query, key, value, attn_mask)
    return out if rank >= 4 else out.view(out.shape[-rank:])


def _check_inputs(query: Tensor, key: Tensor, value: Tensor) -> None:
    for name, tensor in ("query", query), ("key", key), ("value", value):
        if tensor.dim() < 2:
            raise RuntimeError(
                f"{_NAME}: {name} must be [..., length, head size], found {list(tensor.shape)}."
            )
        if tensor.dtype != query.dtype or tensor.device != query.device:
            raise RuntimeError(
                f"{_NAME}: {name} is {tensor.dtype} on {tensor.device}, but query is {query.dtype} "
                f"on {query.device}. Convert it with .to(query)."
            )
    if key.shape[-1] != query.shape[-1] or key.shape[-2] != value.shape[-2]:
        raise RuntimeError(
            f"{_NAME}: key {list(key.shape)} must have the head size of query {list(query.shape)}, "
            f"and the length of value {list(value.shape)}."
        )


def _check_mask(mask: Tensor, query: Tensor, scores: Sequence[int]) -> None:
    calls.check_tensors(attn_mask=mask)
    # Under autocast, a float mask is converted if need be.
    takes = mask.dtype in (torch.bool, torch.float32, query.dtype) or (
        mask.is_floating_point() and modes.autocasts(query)
    )
    if not takes or mask.device != query.device:
        raise RuntimeError(
            f"{_NAME}: attn_mask is {mask.dtype} on {mask.device}, but must be on {query.device}, "
            f"and bool, float32 or {query.dtype} as query is. Convert it with .to()."
        )
    pairs = zip(reversed(mask.shape), reversed(scores), strict=False)
    if mask.dim() > len(scores) or any(size != 1 and size != wanted for size, wanted in pairs):
        raise RuntimeError(
            f"{_NAME}: attn_mask has shape {list(mask.shape)}, but must broadcast to "
            f"[..., queries, keys], which are {list(scores)}."
        )


def _is_top_left(bias: Any, query: Tensor, key: Tensor, is_causal: bool) -> bool:
    """For torch's `causal_upper_left` and `causal_lower_right`."""
    if is_causal:
        raise ValueError(f"{_NAME}: attn_mask is already causal. Leave is_causal out.")
    if bias.variant.name == "UPPER_LEFT":
        return True
    if (bias.seq_len_q, bias.seq_len_kv) != (query.shape[-2], key.shape[-2]):
        raise RuntimeError(
            f"{_NAME}: attn_mask is for {bias.seq_len_q} queries and {bias.seq_len_kv} keys, but "
            f"there are {query.shape[-2]} and {key.shape[-2]}."
        )
    return False


def _broadcast(
    query: Tensor, key: Tensor, value: Tensor, rank: int, groups: bool
) -> Sequence[Tensor]:
    """Views of that rank, with one batch shape, and whose heads the kernels take."""
    tensors = query, key, value
    if query.dim() == rank and query.shape[:-2] == key.shape[:-2] == value.shape[:-2]:
        return tensors
    q, k, v = (t if t.dim() == rank else t[(None,) * (rank - t.dim())] for t in tensors)
    heads, *others = counts = q.shape[-3], k.shape[-3], v.shape[-3]
    if not groups and heads == 1:
        heads = others[0] if others[0] != 1 else others[1]
    batch = [_common(sizes) for sizes in zip(q.shape[:-3], k.shape[:-3], v.shape[:-3], strict=True)]
    fits = all(n in (1, heads) or (groups and n > 0 and heads % n == 0) for n in others)
    if not fits or -1 in batch:
        remedy = "" if groups or fits else " For fewer heads than query has, pass enable_gqa=True."
        shapes = [list(tensor.shape) for tensor in tensors]
        raise RuntimeError(
            f"{_NAME}: query {shapes[0]}, key {shapes[1]} and value {shapes[2]} must broadcast in "
            f"all but their last two dimensions.{remedy}"
        )
    shared = counts[1] if counts[1] == counts[2] else math.lcm(*others)
    k, v = (
        t if t.shape[-3] in (1, shared) else t.repeat_interleave(shared // t.shape[-3], -3)
        for t in (k, v)
    )
    wanted = (q, heads), (k, shared), (v, shared)
    return [t if t.shape[:-2] == (*batch, n) else t.expand(*batch, n, -1, -1) for t, n in wanted]


def _common(sizes: Sequence[int]) -> int:
    """The size that these broadcast to, or -1."""
    larger = [size for size in sizes if size != 1] or [1]
    return larger[0] if all(size == larger[0] for size in larger) else -1


def _nothing(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Tensor:
    """An output with no elements, through which each input gets a gradient of 0."""
    sources = [t for t in (q, k, v, mask) if t is not None and t.requires_grad]
    out: Tensor = sum(
        (t.sum().to(q.dtype) for t in sources), q.new_empty(*q.shape[:-1], v.shape[-1])
    )
    return out


def _by_batches(
    attend: Callable[..., Tensor], q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None
) -> Tensor:
    """The kernels take one batch dimension. Others join it if views allow, or are looped over."""
    rank = q.dim()
    if rank == 4:
        return attend(q, k, v, mask)
    tensors = [q, k, v] if mask is None else [q, k, v, mask[(None,) * (rank - mask.dim())]]
    missing = [None] * (4 - len(tensors))
    for dim in range(rank - 4):
        sizes = q.shape[dim : dim + 2]
        if all(_can_join(tensor, dim, sizes) for tensor in tensors):
            joined = [tensor.flatten(dim, dim + 1) for tensor in tensors]
            return _by_batches(attend, *joined, *missing).view(*q.shape[:-1], v.shape[-1])
    dim = min(range(rank - 3), key=lambda i: q.shape[i])
    count = q.shape[dim]
    slices = [t.unbind(dim) if t.shape[dim] == count else [t.squeeze(dim)] * count for t in tensors]
    outs = [_by_batches(attend, *each, *missing) for each in zip(*slices, strict=True)]
    return torch.stack(outs, dim)


def _can_join(tensor: Tensor, dim: int, sizes: Sequence[int]) -> bool:
    outer, inner = own = tensor.shape[dim : dim + 2]
    if own != sizes:
        return outer == inner == 1
    return outer == 1 or inner == 1 or tensor.stride(dim) == inner * tensor.stride(dim + 1)
