"""Attention with the interface of flash-attn 2.8: `from torchkeel.flash_attn import ...`.

Tensors are `[batch, length, heads, head size]`, or `[tokens, heads, head size]` where sequences lie
end to end. Keys and values may have fewer heads than queries, by a whole factor.

Masks align at the bottom right: query `i` stands at key `i + keys - queries`. A query that sees no
key gives an output of 0, a log-sum-exp of -inf and gradients of 0, and so does a row that belongs
to no sequence.

Every function raises RuntimeError for shapes, dtypes or devices that disagree, and for an index out
of range on the CPU; and UnsupportedError for what this build or device lacks. On a GPU, an index
out of range gives NaN.
"""

from collections.abc import Sequence
from numbers import Integral
from typing import Any

import torch
from torch import Tensor

from ._core import kernels, modes
from ._ops.attention import calls, quick
from ._ops.attention.operators import Extras

__all__ = [
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
]

# The layout of a batch that has no offsets and no pages.
_DENSE = None, None, None


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`softmax(q k' * softmax_scale) v` for each head of each sequence in a batch.

    Args:
        q: `[batch, queries, heads, head size]`.
        k, v: `[batch, keys, KV heads, head size]`. The head size of `v` may differ.
        dropout_p: the share of weights to drop, drawn from torch's generator for the device.
        softmax_scale: by default `head size ** -0.5`.
        causal: whether a query sees no key after its own place.
        window_size: how many keys a query sees before and after its own place; -1 for all.
        softcap: if above 0, a score `s` becomes `softcap * tanh(s / softcap)`.
        alibi_slopes: float32 `[heads]` or `[batch, heads]`. A score loses its head's slope times
            the distance from the query's place to the key.
        deterministic: whether backward must give the same bits each time, as it also does under
            `torch.use_deterministic_algorithms`. That is slower for long sequences on a Hopper GPU.
        return_attn_probs: whether to return `(out, lse, None)`. The log-sum-exp of each query's
            scores is `[batch, heads, queries]`, and has a gradient.

    Returns:
        The output, shaped as `q` is, with the head size of `v`.
    """
    scoring = _scoring(softmax_scale, softcap, causal, window_size)
    return _attend(
        q, k, v, _DENSE, alibi_slopes, dropout_p, scoring, deterministic, return_attn_probs
    )


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
) -> Any:
    """`flash_attn_func` for sequences that lie end to end. Its log-sum-exp is `[heads, tokens]`.

    Args:
        q, k, v: `[tokens, heads, head size]`.
        cu_seqlens_q, cu_seqlens_k: `[batch + 1]`, where each sequence starts and the last one ends.
        max_seqlen_q, max_seqlen_k: not needed, since kernels read each length on the device. A
            wrong value does no harm.
        block_table: `[batch, pages of a sequence]`. With it, `k` and `v` are
            `[pages, page size, KV heads, head size]`, and there is no gradient.
    """
    if not (isinstance(cu_seqlens_q, Tensor) and isinstance(cu_seqlens_k, Tensor)):
        calls.check_tensors(cu_seqlens_q=cu_seqlens_q, cu_seqlens_k=cu_seqlens_k)
    layout = cu_seqlens_q, cu_seqlens_k, block_table
    scoring = _scoring(softmax_scale, softcap, causal, window_size)
    return _attend(
        q, k, v, layout, alibi_slopes, dropout_p, scoring, deterministic, return_attn_probs
    )


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
    *,
    cu_seqlens_q: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    out: Tensor | None = None,
) -> Any:
    """Attention over a cache, to which it first adds any new tokens in place. It has no gradient.

    Args:
        q: `[batch, queries, heads, head size]`.
        k_cache, v_cache: `[rows, capacity, KV heads, head size]`; or with `block_table`,
            `[pages, page size, KV heads, head size]`.
        k, v: `[batch, new tokens, KV heads, head size]`, written from `cache_seqlens` on.
        rotary_cos, rotary_sin: `[positions, rotary size / 2]`. New key `i` is rotated for position
            `cache_seqlens + i`. So is query `i` with `causal` or any window other than (-1, -1);
            without, every query is rotated for `cache_seqlens`.
        cache_seqlens: where each sequence ends before the new tokens; by default, the capacity. It
            is not changed.
        cache_batch_idx: `[batch]`, each sequence's row of the cache or of `block_table`.
        cache_leftpad: `[batch]`, where each sequence starts.
        block_table: `[rows, pages of a sequence]`. A sequence of length 0 is idle if its first page
            or its `cache_batch_idx` is -1: it takes no new tokens, and its output is 0.
        rotary_interleaved: whether pairs are neighbours, or half the rotary size apart.
        num_splits: among how many workers to split each sequence's keys; 0 chooses.
        return_softmax_lse: whether to return `(out, lse)`.
        cu_seqlens_q: `[batch + 1]`, where each sequence's queries start and the last one's end.
            With it `q`, `k` and `v` are `[tokens, heads, head size]`, and the log-sum-exp is
            `[heads, tokens]`. A sequence with no query is idle, whatever its indices hold.
        q_descale, k_descale, v_descale: for a tensor of 8 bits, what its elements are multiplied
            by: float32 that broadcasts to `[batch, KV heads]`. Caches may be float8_e4m3fn,
            float8_e5m2 or int8. New tokens are divided by their scale and saturate, unless they
            are of the cache's dtype. Queries of FP8 give an output of bfloat16.
        out: where to write the output, which is then returned.

    The other arguments are those of `flash_attn_func`.
    """
    if not (isinstance(q, Tensor) and isinstance(k_cache, Tensor) and isinstance(v_cache, Tensor)):
        calls.check_tensors(q=q, k_cache=k_cache, v_cache=v_cache)
    step: tuple[Tensor | None, ...] = cu_seqlens_q, q_descale, k_descale, v_descale
    if cu_seqlens_q is None and q_descale is None and k_descale is None and v_descale is None:
        step = ()
    if step or out is not None:
        names = "out", "cu_seqlens_q", "q_descale", "k_descale", "v_descale"
        given = zip(names, (out, *step), strict=False)
        calls.check_tensors(**{name: value for name, value in given if value is not None})
    if cache_seqlens is not None and not isinstance(cache_seqlens, Tensor):
        if not isinstance(cache_seqlens, (int, torch.SymInt, Integral)):
            found = type(cache_seqlens).__name__
            raise TypeError(f"attention: cache_seqlens must be a tensor or an int, found {found}.")
        if q.is_nested:
            kernels.check_plain("attention", q)
        batch = q.shape[:1] if cu_seqlens_q is None else (max(cu_seqlens_q.numel() - 1, 0),)
        cache_seqlens = q.new_full(batch, cache_seqlens, dtype=torch.int64)
    layout = cache_seqlens, cache_batch_idx, cache_leftpad, block_table
    scoring = _scoring(softmax_scale, softcap, causal, window_size)
    adds = k is not None or v is not None or rotary_cos is not None or rotary_sin is not None
    if not (adds or step or return_softmax_lse) and out is alibi_slopes is None:
        found = quick.decode(q, k_cache, v_cache, layout, scoring, num_splits)
        if found is not None:
            return found
    if modes.autocasts(q) and k_cache.itemsize == 1:
        q, k, v = modes.autocast_inputs(q, k, v)
    elif modes.autocasts(q):  # a copy of the cache would lose the new tokens, so its type rules
        q = q.to(k_cache.dtype)
        k, v = (None if new is None else new.to(k_cache.dtype) for new in (k, v))
    new = (k, v, rotary_cos, rotary_sin, rotary_interleaved) if adds else ()
    rest = *layout, alibi_slopes, *scoring, num_splits, *new, *step
    outputs = calls.with_cache(q, k_cache, v_cache, out, rest, adds)
    return outputs if return_softmax_lse else outputs[0]


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_func` on `qkv` of `[batch, length, 3, heads, head size]`."""
    q, k, v = _unpack("qkv", qkv, "batch", "length")
    scoring = _scoring(softmax_scale, softcap, causal, window_size)
    return _attend(
        q, k, v, _DENSE, alibi_slopes, dropout_p, scoring, deterministic, return_attn_probs
    )


def flash_attn_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_func` on `kv` of `[batch, length, 2, KV heads, head size]`."""
    k, v = _unpack("kv", kv, "batch", "length")
    scoring = _scoring(softmax_scale, softcap, causal, window_size)
    return _attend(
        q, k, v, _DENSE, alibi_slopes, dropout_p, scoring, deterministic, return_attn_probs
    )


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_varlen_func` on `qkv` of `[tokens, 3, heads, head size]`."""
    q, k, v = _unpack("qkv", qkv, "tokens")
    if not isinstance(cu_seqlens, Tensor):
        calls.check_tensors(cu_seqlens=cu_seqlens)
    layout = cu_seqlens, cu_seqlens, None
    scoring = _scoring(softmax_scale, softcap, causal, window_size)
    return _attend(
        q, k, v, layout, alibi_slopes, dropout_p, scoring, deterministic, return_attn_probs
    )


def flash_attn_varlen_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_varlen_func` on `kv` of `[tokens, 2, KV heads, head size]`."""
    k, v = _unpack("kv", kv, "tokens")
    if not (isinstance(cu_seqlens_q, Tensor) and isinstance(cu_seqlens_k, Tensor)):
        calls.check_tensors(cu_seqlens_q=cu_seqlens_q, cu_seqlens_k=cu_seqlens_k)
    layout = cu_seqlens_q, cu_seqlens_k, None
    scoring = _scoring(softmax_scale, softcap, causal, window_size)
    return _attend(
        q, k, v, layout, alibi_slopes, dropout_p, scoring, deterministic, return_attn_probs
    )


def _unpack(name: str, packed: Tensor, *leading: str) -> tuple[Tensor, ...]:
    """The tensors that the letters of `name` stand for."""
    if not isinstance(packed, Tensor):
        calls.check_tensors(**{name: packed})
    if packed.is_nested:
        kernels.check_plain("attention", packed)
    shape = packed.shape
    if len(shape) != len(leading) + 3 or shape[-3] != len(name):
        raise RuntimeError(
            f"attention: {name} must be [{', '.join(leading)}, {len(name)}, heads, head size], "
            f"found shape {list(shape)}."
        )
    return packed.unbind(-3)


def _scoring(
    scale: float | None, softcap: float, causal: bool, window_size: Sequence[int]
) -> calls.Scoring:
    try:
        left, right = window_size
    except (TypeError, ValueError):
        raise TypeError(
            f"attention: window_size must be (left, right), found {window_size!r}. "
            "(-1, -1) sets no limit."
        ) from None
    if type(softcap) is not float or (scale is not None and type(scale) is not float):
        calls.check_constant("softmax_scale", scale)
        calls.check_constant("softcap", softcap)
    return scale, softcap, left, 0 if causal else right


def _attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    layout: tuple[Tensor | None, Tensor | None, Tensor | None],
    slopes: Tensor | None,
    dropout: float,
    scoring: calls.Scoring,
    deterministic: bool,
    with_lse: bool,
) -> Any:
    if not (isinstance(q, Tensor) and isinstance(k, Tensor) and isinstance(v, Tensor)):
        calls.check_tensors(q=q, k=k, v=v)
    more = Extras(deterministic=True) if deterministic else ()
    out, lse = calls.attend(q, k, v, layout, slopes, dropout, scoring, more, with_lse)
    return (out, lse, None) if with_lse else out
