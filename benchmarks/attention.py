"""The rows for attention: forward, training and decoding, and the same work in pages or packed."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import sdpa
import torch
from case import SWEEP, Amount, Case, Contest, Point, dtype_name
from results import OURS
from timing import Work
from torch import Tensor, bfloat16, float32

from torchkeel.flash_attn import flash_attn_func, flash_attn_varlen_func, flash_attn_with_kvcache

_PAGE_SIZE = 16
_FORWARD, _TRAINING, _DECODING = "attention", "attention and gradients", "decode attention"
_KINDS = {"A": _FORWARD, "T": _TRAINING, "D": _DECODING}


@dataclass(frozen=True)
class _Row:
    """The id's letter says what is timed."""

    id: str
    device: str
    dtype: torch.dtype
    batch: int
    length: int
    heads: int
    kv_heads: int
    size: int
    causal: bool = False

    @property
    def kind(self) -> str:
        return _KINDS[self.id[0]]

    def describe(self, batch: object, length: object) -> str:
        shape = f"{batch} x {length} x {self.heads}/{self.kv_heads} x {self.size}"
        return f"{self.kind} {dtype_name(self.dtype)}, {shape}" + ", causal" * self.causal


_ROWS = [
    _Row("A1", "cuda", bfloat16, 4, 4096, 32, 8, 128, causal=True),
    _Row("A2", "cuda", bfloat16, 2, 8192, 16, 16, 128),
    _Row("A3", "cuda", bfloat16, 16, 1024, 32, 32, 64, causal=True),
    _Row("A4", "cuda", bfloat16, 2, 8192, 8, 8, 256, causal=True),
    _Row("T1", "cuda", bfloat16, 4, 4096, 32, 8, 128, causal=True),
    _Row("T2", "cuda", bfloat16, 16, 1024, 32, 32, 64, causal=True),
    _Row("D1", "cuda", bfloat16, 1, 32768, 32, 8, 128),
    _Row("D2", "cuda", bfloat16, 64, 4096, 32, 8, 128),
    _Row("D3", "cuda", bfloat16, 8, 1024, 32, 8, 128),
    _Row("A5", "cpu", bfloat16, 1, 2048, 16, 4, 128, causal=True),
    _Row("A6", "cpu", float32, 1, 2048, 16, 4, 128, causal=True),
    _Row("A7", "cpu", float32, 4, 512, 12, 12, 64),
    _Row("T3", "cpu", bfloat16, 1, 2048, 16, 4, 128, causal=True),
    _Row("D4", "cpu", bfloat16, 1, 16384, 32, 8, 128),
    _Row("D5", "cpu", float32, 8, 2048, 32, 8, 128),
]
_SWEPT = ("A1", "A3", "T1", "T2", "D1", "D3", "A5", "A7", "D4")


def _work(row: _Row, attention: sdpa.Attention, inputs: list[Tensor], grad: Tensor) -> Work:
    """`grad` and the results are in the layout of `inputs`."""
    if row.kind != _TRAINING:
        return partial(attention, *inputs)
    leaves = [tensor.detach().requires_grad_() for tensor in inputs]
    return lambda: torch.autograd.grad(attention(*leaves), leaves, grad)


def _variant(row: _Row, layout: str, inputs: list[Tensor]) -> tuple[sdpa.Attention, list[Tensor]]:
    """The row's work with its sequences end to end, or with its keys in shuffled pages."""
    q, k, v = inputs
    table = None
    if layout == "paged":
        order = torch.randperm(row.batch * row.length // _PAGE_SIZE, device=row.device)
        k, v = (t.view(len(order), _PAGE_SIZE, *t.shape[2:])[order.argsort()] for t in (k, v))
        table = order.view(row.batch, -1).int()
    if row.kind == _DECODING:
        return partial(flash_attn_with_kvcache, block_table=table), [q, k, v]
    starts = torch.arange(row.batch + 1, dtype=torch.int32, device=row.device) * row.length
    lengths = starts, starts, row.length, row.length

    def packed(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        keys = (k.flatten(0, 1), v.flatten(0, 1)) if table is None else (k, v)
        out = flash_attn_varlen_func(
            q.flatten(0, 1), *keys, *lengths, causal=row.causal, block_table=table
        )
        return out.view_as(q)

    return packed, [q, k, v]


def _contest(row: _Row, layout: str) -> Contest:
    queries = 1 if row.kind == _DECODING else row.length
    shapes = [(queries, row.heads)] * 2 + [(row.length, row.kv_heads)] * 2
    grad, *inputs = (
        torch.randn(row.batch, *shape, row.size, dtype=row.dtype, device=row.device)
        for shape in shapes
    )
    ours = flash_attn_with_kvcache if queries == 1 else flash_attn_func
    dense = _work(row, partial(ours, causal=row.causal), inputs, grad)
    # Each peer gets the layout that torch's own interface has, heads first.
    their_grad, *theirs = (tensor.transpose(1, 2).contiguous() for tensor in (grad, *inputs))

    def peer(attention: sdpa.Attention) -> Work:
        attention = partial(attention, is_causal=row.causal, dropout_p=0.0)
        work = _work(row, attention, theirs, their_grad)
        return lambda: _length_first(work())

    def reference(dtype: torch.dtype) -> object:
        if dtype == row.dtype:
            return peer(sdpa.plain)()
        wanted = their_grad if row.kind == _TRAINING else None
        return _length_first(sdpa.exact(*theirs, row.causal, wanted))

    if layout:
        rivals = {OURS: _work(row, *_variant(row, layout, inputs), grad), "torchkeel, dense": dense}
    else:
        ways = sdpa.peers(*theirs[:2], row.device)
        rivals = {OURS: dense} | {name: peer(attention) for name, attention in ways.items()}
    flops = 4 * grad.numel() * row.length / (1 + row.causal)
    moved = sum(tensor.nbytes for tensor in (grad, *inputs))
    if row.kind == _TRAINING:
        flops, moved = 3.5 * flops, 3 * moved
    return Contest(rivals, row.dtype, reference, Amount(row.dtype, flops, moved))


def _length_first(result: Tensor | Sequence[Tensor]) -> list[Tensor]:
    return [t.transpose(1, 2) for t in ([result] if isinstance(result, Tensor) else result)]


def _rows(device: str, tiny: bool) -> Iterator[_Row]:
    for row in _ROWS:
        if row.device == device:
            yield replace(row, batch=1, length=2 * _PAGE_SIZE, size=16) if tiny else row


def cases(device: str, tiny: bool) -> Iterator[Case]:
    layouts = {"A": ("varlen", "paged"), "T": ("varlen",), "D": ("paged",)}
    words = {"varlen": "end to end", "paged": f"in pages of {_PAGE_SIZE}"}
    for row in _rows(device, tiny):
        yield Case(row.id, row.describe(row.batch, row.length), partial(_contest, row, ""))
        for layout in layouts.get(row.id[0], ()):
            work = f"{row.id} {words[layout]}"
            yield Case(f"{row.id}-{layout}", work, partial(_contest, row, layout))


def sweeps(device: str, tiny: bool) -> Iterator[Case]:
    """Shorter and longer sequences. Except in decoding, a batch of longer ones has fewer."""
    for row in _rows(device, tiny):
        for factor in SWEEP if row.id in _SWEPT else ():
            length = round(row.length * factor)
            batch = (
                row.batch if row.kind == _DECODING or factor < 1 else int(row.batch / factor) or 1
            )
            yield Case(
                f"S-{row.id}-{length}",
                row.describe(batch, length),
                partial(_contest, replace(row, batch=batch, length=length), ""),
                Point(f"{row.id}: {row.describe('B', 'N')}", "length", length),
            )
