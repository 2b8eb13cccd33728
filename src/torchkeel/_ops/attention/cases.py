"""The calls of attention that `selftest` checks."""

from collections.abc import Callable, Collection, Iterator
from functools import partial

import torch
from torch import Tensor

from ...attend import attention
from ...flash_attn import flash_attn_func, flash_attn_varlen_func, flash_attn_with_kvcache
from ..case import NARROW, Case


def _causal(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    k, v = (t.repeat_interleave(q.shape[2] // t.shape[2], 2) for t in (k, v))
    seen = torch.ones(q.shape[1], k.shape[1], dtype=torch.bool).tril(k.shape[1] - q.shape[1])
    scores = torch.einsum("bihd,bjhd->bhij", q, k) * q.shape[3] ** -0.5
    return torch.einsum("bhij,bjhd->bihd", scores.where(seen, -torch.inf).softmax(3), v)


def _paged(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The keys and values in pages of 16, last page first, and their table."""
    k, v = (t.view(-1, 16, *t.shape[2:]).flip(0) for t in (k, v))
    return k, v, torch.arange(len(k), device=q.device).flip(0).view(len(q), -1)


def _packed(q: Tensor, k: Tensor, v: Tensor, paged: bool = False) -> Tensor:
    starts = (torch.arange(len(t) + 1, device=q.device) * t.shape[1] for t in (q, k))
    lengths = next(starts), next(starts), q.shape[1], k.shape[1]
    k, v, table = _paged(q, k, v) if paged else (k.flatten(0, 1), v.flatten(0, 1), None)
    out: Tensor = flash_attn_varlen_func(
        q.flatten(0, 1), k, v, *lengths, causal=True, block_table=table
    )
    return out.view_as(q)


def _decode(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """The cache lacks the last token until the call appends it."""
    last = k.shape[1] - 1
    k_cache, v_cache, table = _paged(q, *(torch.cat([t[:, :last], t[:, :1]], 1) for t in (k, v)))
    out: Tensor = flash_attn_with_kvcache(
        q,
        k_cache,
        v_cache,
        k[:, last:],
        v[:, last:],
        cache_seqlens=last,
        block_table=table,
        num_splits=2,
    )
    return out


def _step(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Quantises all of the keys and values into an empty cache."""
    rows = torch.arange(len(q) + 1, device=q.device) * q.shape[1]
    k_cache, v_cache = (torch.zeros_like(t).to(torch.float8_e4m3fn) for t in (k, v))
    scale = torch.tensor(0.125, device=q.device)
    out: Tensor = flash_attn_with_kvcache(
        q.flatten(0, 1),
        k_cache,
        v_cache,
        k.flatten(0, 1),
        v.flatten(0, 1),
        cache_seqlens=0,
        causal=True,
        cu_seqlens_q=rows,
        k_descale=scale,
        v_descale=scale,
    )
    return out.view_as(q)


def _step_by_hand(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return _causal(q, *((t * 8).to(torch.float8_e4m3fn).double() / 8 for t in (k, v)))


def _checkered(q: Tensor, k: Tensor) -> Tensor:
    places = torch.arange(k.shape[1], device=q.device)
    return (places[: q.shape[1], None] + places) % 3 > 0


def _with_pairs(q: Tensor, k: Tensor, v: Tensor, bias: Tensor, sinks: Tensor) -> Tensor:
    out: Tensor = attention(q, k, v, mask=_checkered(q, k), bias=bias, sinks=sinks)
    return out


def _with_pairs_by_hand(q: Tensor, k: Tensor, v: Tensor, bias: Tensor, sinks: Tensor) -> Tensor:
    scores = torch.einsum("bihd,bjhd->bhij", q, k) * q.shape[3] ** -0.5 + bias
    weights = scores.exp() * _checkered(q, k)
    sums = weights.sum(3, keepdim=True) + sinks.exp()[:, None, None]
    return torch.einsum("bhij,bjhd->bihd", weights / sums, v)


def cases(families: Collection[str]) -> Iterator[Case]:
    trains = "attention_backward" in families
    forms: list[tuple[str, str, Callable[..., Tensor], int, bool]] = [
        ("forward", "flash_attn_func", partial(flash_attn_func, causal=True), 140, trains),
        ("forward", "flash_attn_varlen_func", _packed, 140, trains),
        ("prefill", "paged prefill", partial(_packed, paged=True), 140, False),
        ("decode", "flash_attn_with_kvcache", _decode, 1, False),
    ]
    for family, name, op, queries, differentiable in forms:
        for size in (64, 128, 256) if f"attention_{family}" in families else ():
            shapes = (2, queries, 2, size), (2, 176, 1, size), (2, 176, 1, size)
            yield Case(f"{name}, {size}", shapes, op, _causal, differentiable)
    if "attention_decode" in families and "eight_bits" in families:
        for length in 1, 40:
            tokens = (3, length, 2, 64), (3, length, 1, 64), (3, length, 1, 64)
            yield Case(f"a step on FP8, {length}", tokens, _step, _step_by_hand, False, NARROW)
    if "attention_forward" in families and "attention_masks" in families:
        given = (2, 40, 8, 64), (2, 76, 8, 64), (2, 76, 8, 64), (8, 40, 76), (8,)
        yield Case(
            "attention with mask, bias and sinks", given, _with_pairs, _with_pairs_by_hand, trains
        )
