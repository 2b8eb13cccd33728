"""The rows for 8 bits, each beside torchkeel's own call on the same values in bf16.

P1 is one call for a mixed step, beside a call for its prefill and another for its decoding.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

import torch
from case import Amount, Case, Contest
from grouped import skewed
from results import OURS
from torch import Tensor, bfloat16, float8_e4m3fn, int8
from workloads import skewed_lengths

import torchkeel
from torchkeel.flash_attn import flash_attn_with_kvcache

_PEER = "torchkeel, in bf16"
_NAMES = {float8_e4m3fn: "FP8", int8: "int8"}
# A power of two, so that bf16 holds the very same values.
_SCALE = 1 / 32
_PAGE_SIZE = 16


def _stored(shape: tuple[int, ...], dtype: torch.dtype, device: str) -> tuple[Tensor, Tensor]:
    """Random numbers in 8 bits, and their values."""
    stored = (torch.randn(shape, device=device) / _SCALE).clamp(-127, 127).to(dtype)
    return stored, stored.bfloat16() * _SCALE


@dataclass(frozen=True)
class _Attention:
    id: str
    device: str
    dtype: torch.dtype
    batch: int
    length: int
    heads: tuple[int, int] = 32, 8
    decodes: bool = True  # or else there is a query for each key
    narrow_queries: bool = False
    is_skewed: bool = False  # then `length` is the mean
    is_paged: bool = False

    def describe(self) -> str:
        shape = f"{self.batch} x {self.length} x {self.heads[0]}/{self.heads[1]} x 128"
        kind = _NAMES[self.dtype] + " keys and values" * (not self.narrow_queries)
        layout = ", skewed" * self.is_skewed + f", in pages of {_PAGE_SIZE}" * self.is_paged
        return f"{'decode ' * self.decodes}attention {kind}, {shape}{layout}"

    def tiny(self) -> "_Attention":
        return replace(self, batch=1, length=32)

    def contest(self) -> Contest:
        lengths = (
            skewed_lengths(self.batch, self.length).tolist() if self.is_skewed else [self.length]
        )
        room = -(-max(lengths) // _PAGE_SIZE) * _PAGE_SIZE
        rows = 1 if self.decodes else room, room, room
        stored, wide = zip(
            *(
                _stored((self.batch, length, heads, 128), self.dtype, self.device)
                for length, heads in zip(rows, (*self.heads, self.heads[1]), strict=True)
            ),
            strict=True,
        )
        q = (stored if self.narrow_queries else wide)[0]
        scale = torch.tensor(_SCALE, device=self.device)
        scales = {f"{name}_descale": scale for name in "qkv"[not self.narrow_queries :]}
        call = partial(flash_attn_with_kvcache if self.decodes else torchkeel.attention)
        used = torch.tensor(lengths, dtype=torch.int32, device=self.device).expand(self.batch)
        if self.is_skewed:
            call = partial(call, cache_seqlens=used)
        caches = [*stored[1:], *wide[1:]]
        if self.is_paged:
            order = torch.randperm(self.batch * room // _PAGE_SIZE, device=self.device)
            pages = (t.view(len(order), _PAGE_SIZE, *t.shape[2:]) for t in caches)
            caches = [t.view(torch.uint8)[order.argsort()].view(t.dtype) for t in pages]
            call = partial(call, block_table=order.view(self.batch, -1).int())

        def reference(dtype: torch.dtype) -> Tensor:
            each = zip(*(t.split(1) for t in wide), used.tolist(), strict=True)
            return torch.cat(
                [_by_torch(dtype, q, k[:, :n], v[:, :n], False) for q, k, v, n in each]
            )

        keys = int(used.sum())
        moved = q.nbytes + wide[0].nbytes + 2 * keys * stored[1][0, 0].nbytes
        rivals = {
            OURS: partial(call, q, *caches[:2], **scales),
            _PEER: partial(call, wide[0], *caches[2:]),
        }
        return Contest(
            rivals, bfloat16, reference, Amount(bfloat16, 4 * q[0].numel() * keys, moved)
        )


def _by_torch(dtype: torch.dtype, q: Tensor, k: Tensor, v: Tensor, causal: bool) -> Tensor:
    inputs = (tensor.transpose(1, 2).to(dtype) for tensor in (q, k, v))
    seen = torch.ones(q.shape[1], k.shape[1], dtype=torch.bool, device=q.device) if causal else None
    mask = None if seen is None else seen.tril(k.shape[1] - q.shape[1])
    attend = torch.nn.functional.scaled_dot_product_attention
    return attend(*inputs, mask, enable_gqa=True).transpose(1, 2)


@dataclass(frozen=True)
class _Experts:
    id: str
    device: str
    groups: int
    rows: int
    k: int
    n: int
    both: bool = False  # whether the activations are FP8 too

    def describe(self) -> str:
        sides = "on both sides" if self.both else "weights"
        sizes = f"{self.groups} groups, {self.rows} rows, k {self.k}, n {self.n}"
        return f"grouped_mm FP8 {sides}, {sizes}"

    def tiny(self) -> "_Experts":
        return replace(self, groups=2, rows=9, k=128, n=128)

    def contest(self) -> Contest:
        sizes = skewed(self.groups, self.rows)
        offs = torch.tensor(sizes, device=self.device).cumsum(0).int()
        x, wide_x = _stored((self.rows, self.k), float8_e4m3fn, self.device)
        w, wide_w = _stored((self.groups, self.n, self.k), float8_e4m3fn, self.device)
        full = partial(torch.full, fill_value=_SCALE, device=self.device)
        scales = {"w_scale": full((self.groups, self.k // 128, self.n // 128))}
        if self.both:
            scales = {"x_scale": full((self.rows,)), "w_scale": full((self.groups, self.n))}
        product = partial(torchkeel.grouped_mm, offs=offs)

        def reference(dtype: torch.dtype) -> Tensor:
            pairs = zip(wide_x.split(sizes), wide_w, strict=True)
            return torch.cat([rows.to(dtype) @ matrix.T.to(dtype) for rows, matrix in pairs])

        left = x if self.both else wide_x
        rivals = {
            OURS: partial(product, left, w.mT, **scales),
            _PEER: partial(product, wide_x, wide_w.mT),
        }
        if self.both:
            theirs = partial(torch._scaled_grouped_mm, x, w.mT, *scales.values(), offs)
            rivals["torch scaled_grouped_mm"] = partial(theirs, out_dtype=bfloat16)
        moved = left.nbytes + sum(map(bool, sizes)) * w[0].nbytes + 2 * self.rows * self.n
        return Contest(rivals, bfloat16, reference, Amount(bfloat16, 2 * x.numel() * self.n, moved))


@dataclass(frozen=True)
class _Step:
    id: str
    device: str
    batch: int
    length: int
    prefill: int  # the queries of the first sequence

    def describe(self) -> str:
        shape = f"{self.batch} x {self.length} x 32/8 x 128"
        return f"a step bf16, {shape}, one with {self.prefill} queries"

    def tiny(self) -> "_Step":
        return replace(self, batch=3, length=32, prefill=8)

    def contest(self) -> Contest:
        counts = [0, self.prefill] + [1] * (self.batch - 1)
        starts = torch.tensor(counts, device=self.device).cumsum(0)
        q = torch.randn(sum(counts), 32, 128, device=self.device).bfloat16()
        k, v = torch.randn(2, self.batch, self.length, 8, 128, device=self.device).bfloat16()
        parts = (q[None, : self.prefill], k[:1], v[:1]), (q[self.prefill :, None], k[1:], v[1:])

        def apart(call: partial[Tensor]) -> Tensor:
            return torch.cat([call(*part, causal=True).flatten(0, 1) for part in parts])

        rivals = {
            OURS: partial(flash_attn_with_kvcache, q, k, v, causal=True, cu_seqlens_q=starts),
            "torchkeel, in two calls": partial(apart, partial(flash_attn_with_kvcache)),
        }
        amount = Amount(bfloat16, 4 * q.numel() * self.length, 2 * (q.nbytes + k.nbytes))
        return Contest(rivals, bfloat16, lambda dtype: apart(partial(_by_torch, dtype)), amount)


_ROWS = [
    _Attention("Q1", "cuda", float8_e4m3fn, 64, 4096),
    _Attention("Q1-paged", "cuda", float8_e4m3fn, 64, 4096, is_paged=True),
    _Attention("Q1-skewed", "cuda", float8_e4m3fn, 64, 2048, is_skewed=True),
    _Attention("Q1-skewed-paged", "cuda", float8_e4m3fn, 64, 2048, is_skewed=True, is_paged=True),
    _Attention("Q2", "cuda", float8_e4m3fn, 2, 8192, (16, 16), decodes=False, narrow_queries=True),
    _Attention("Q2-bf16", "cuda", float8_e4m3fn, 2, 8192, (16, 16), decodes=False),
    _Experts("Q3", "cuda", 128, 512, 2048, 768),
    _Experts("Q4", "cuda", 128, 32768, 2048, 768, both=True),
    _Attention("Q5", "cpu", int8, 1, 16384),
    _Attention("Q6", "cpu", float8_e4m3fn, 1, 16384),
    _Experts("Q7", "cpu", 32, 64, 2048, 768),
    _Experts("Q8", "cpu", 32, 2048, 1024, 512),
    _Step("P1", "cpu", 16, 2048, 64),
]


def cases(device: str, tiny: bool) -> Iterator[Case]:
    for row in (row.tiny() if tiny else row for row in _ROWS if row.device == device):
        yield Case(row.id, row.describe(), row.contest)
