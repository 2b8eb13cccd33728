"""Attention with every option: masks, a bias, sinks, and sequences that are padded or packed."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ._ops.attention import calls, patterns
from ._ops.attention.operators import Extras
from .masks import BlockMask

__all__ = ["attention"]

_OPTIONAL = "bias", "sinks", "seqused_q", "seqused_k", "q_descale", "k_descale", "v_descale"


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool = False,
    window: Sequence[int | None] | None = None,
    mask: Any = None,
    bias: Tensor | None = None,
    sinks: Tensor | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    dropout: float = 0.0,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    deterministic: bool = False,
    return_lse: bool = False,
) -> Any:
    """`softmax(q k' * scale + bias) v` for each head of each sequence.

    A query sees a key only if `causal`, `window`, `mask` and `seqused_k` all let it. One that sees
    no key gives an output of 0.

    Args:
        q: `[batch, queries, heads, head size]`; with `cu_seqlens_q`, `[tokens, heads, head size]`.
        k, v: likewise. They may have fewer heads, by a whole factor, and `v` another head size.
        causal: whether a query sees no key after its own place, which is aligned at the bottom
            right: the last query of a sequence stands at its last key.
        window: how many keys a query sees before and after that place; None for all.
        mask: a bool tensor that broadcasts to `[batch, heads, queries, keys]`, where True is
            visible; or a `BlockMask`, torchkeel's or FlexAttention's. Queries and keys count from
            the start of their sequence, so for packed ones it must reach to the end of the longest.
        bias: broadcasts likewise, and is float32 or of the dtype of `q`. It is added after the
            scale and the softcap, and -inf hides a key. It has a gradient.
        sinks: `[heads]`: one more logit in each softmax, which has no value. It has a gradient.
        scale: by default `head size ** -0.5`.
        softcap: a score `s` becomes `softcap * tanh(s / softcap)`.
        dropout: the share of weights to drop, drawn from torch's generator for the device.
        cu_seqlens_q, cu_seqlens_k: `[batch + 1]`, where each sequence starts and the last one ends.
        seqused_q, seqused_k: `[batch]`, how many of each sequence's rows count. The others may hold
            anything, and get an output and gradients of 0.
        q_descale, k_descale, v_descale: for tensors of 8 bits, as in `flash_attn_with_kvcache`.
            There is then no gradient.
        deterministic: whether backward must give the same bits each time, as it also does under
            `torch.use_deterministic_algorithms`. That is slower for long sequences on a Hopper GPU.
        return_lse: whether to return `(out, lse)`. The log-sum-exp of each query's scores and sink
            is `[batch, heads, queries]` or `[heads, tokens]`, and has a gradient.

    Returns:
        The output, shaped as `q` is, with the head size of `v`.
    """
    if not (isinstance(q, Tensor) and isinstance(k, Tensor) and isinstance(v, Tensor)):
        calls.check_tensors(q=q, k=k, v=v)
    optional = bias, sinks, seqused_q, seqused_k, q_descale, k_descale, v_descale
    has_more = mask is not None or deterministic
    for value in optional:
        if value is not None:
            has_more = True
            if not isinstance(value, Tensor):
                given = zip(_OPTIONAL, optional, strict=True)
                calls.check_tensors(**{name: each for name, each in given if each is not None})
    if cu_seqlens_q is not None and not isinstance(cu_seqlens_q, Tensor):
        calls.check_tensors(cu_seqlens_q=cu_seqlens_q)
    if cu_seqlens_k is not None and not isinstance(cu_seqlens_k, Tensor):
        calls.check_tensors(cu_seqlens_k=cu_seqlens_k)
    if scale is not None or softcap is not None or type(dropout) is not float:
        for name, number in ("scale", scale), ("softcap", softcap), ("dropout", dropout):
            if number is not None and type(number) is not float:
                calls.check_constant(name, number)
    if softcap is not None and softcap < 0:
        raise ValueError(
            f"attention: softcap is {softcap}, but must be above 0. None turns it off."
        )
    left, right = (-1, -1) if window is None else calls.limits(window)
    if sinks is not None and sinks.is_floating_point():
        sinks = sinks.to(torch.float64 if q.dtype == torch.float64 else torch.float32)
    more: Extras | tuple[()] = ()
    if has_more:
        pairs = _mask_arguments(mask, q, cu_seqlens_q)
        more = Extras(
            *pairs,
            bias=bias,
            sinks=sinks,
            seqused_q=seqused_q,
            seqused_k=seqused_k,
            q_descale=q_descale,
            k_descale=k_descale,
            v_descale=v_descale,
            deterministic=deterministic,
        )
    scoring = scale, softcap or 0.0, left, 0 if causal else right
    outputs = calls.attend(
        q, k, v, (cu_seqlens_q, cu_seqlens_k, None), None, dropout, scoring, more, return_lse
    )
    return outputs if return_lse else outputs[0]


def _mask_arguments(mask: Any, q: Tensor, starts: Tensor | None) -> tuple[Any, Any, Any]:
    if mask is None or isinstance(mask, Tensor):
        return mask, None, None
    if isinstance(mask, BlockMask):
        return mask.blocks, mask.patterns, mask.span
    if not patterns.is_flex(mask):
        remedy = " Make one of a rule with torchkeel.block_mask." if callable(mask) else ""
        raise TypeError(
            f"attention: mask must be a bool tensor or a BlockMask, found "
            f"{type(mask).__name__}.{remedy}"
        )
    if q.dim() < 3:  # the operator says what is wrong
        return None, None, None
    batch = q.shape[0] if starts is None else starts.numel() - 1
    return patterns.of_flex(mask, batch, q.shape[-2])
