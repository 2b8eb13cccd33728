"""The rows for attention: forward, training and decoding, and the same work in pages or packed."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import torch
from case import OURS, Case, Contest, dtype_name
from timing import Work
from torch import Tensor, bfloat16, float32
from torch.nn.attention import SDPBackend, sdpa_kernel

from torchkeel.flash_attn import flash_attn_func, flash_attn_varlen_func, flash_attn_with_kvcache

_PAGE_SIZE = 16
_PEERS = {
    "cuda": {"cuDNN": SDPBackend.CUDNN_ATTENTION, "torch flash": SDPBackend.FLASH_ATTENTION},
    "cpu": {"torch SDPA": SDPBackend.FLASH_ATTENTION},
}

_Attention = Callable[[Tensor, Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class _Row:
    """The id's letter says what is timed: A forward, T forward and backward, D one new token."""

    id: str
    device: str
    dtype: torch.dtype
    batch: int
    length: int
    heads: int
    kv_heads: int
    size: int
    causal: bool = False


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


def _sdpa(backend: SDPBackend, row: _Row, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    with sdpa_kernel(backend):
        return torch.nn.functional.scaled_dot_product_attention(
            q, k, v, is_causal=row.causal, enable_gqa=row.heads != row.kv_heads
        ).transpose(1, 2)


def _work(row: _Row, attention: _Attention, inputs: list[Tensor], grad: Tensor) -> Work:
    if row.id[0] != "T":
        return partial(attention, *inputs)
    leaves = [tensor.detach().requires_grad_() for tensor in inputs]

    def train() -> list[Tensor]:
        grads = torch.autograd.grad(attention(*leaves), leaves, grad)
        return [g if g.shape[1] == row.length else g.transpose(1, 2) for g in grads]

    return train


def _variant(row: _Row, layout: str, inputs: list[Tensor]) -> tuple[_Attention, list[Tensor]]:
    """The row's work with its sequences end to end, or with its keys in shuffled pages."""
    q, k, v = inputs
    table = None
    if layout == "paged":
        order = torch.randperm(row.batch * row.length // _PAGE_SIZE, device=row.device)
        k, v = (t.view(len(order), _PAGE_SIZE, *t.shape[2:])[order.argsort()] for t in (k, v))
        table = order.view(row.batch, -1).int()
    if row.id[0] == "D":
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
    torch.manual_seed(0)
    queries = 1 if row.id[0] == "D" else row.length
    shapes = [(queries, row.heads)] * 2 + [(row.length, row.kv_heads)] * 2
    grad, *inputs = (
        torch.randn(row.batch, *shape, row.size, dtype=row.dtype, device=row.device)
        for shape in shapes
    )
    ours = flash_attn_with_kvcache if queries == 1 else flash_attn_func
    dense = _work(row, partial(ours, causal=row.causal), inputs, grad)
    if layout:
        rivals = {OURS: _work(row, *_variant(row, layout, inputs), grad), "torchkeel, dense": dense}
    else:
        # Each peer gets the layout that torch's own interface has, heads first.
        theirs = [tensor.transpose(1, 2).contiguous() for tensor in inputs]
        their_grad = grad.transpose(1, 2).contiguous().transpose(1, 2)
        rivals = {OURS: dense}
        for name, backend in _PEERS[row.device].items():
            rivals[name] = _work(row, partial(_sdpa, backend, row), theirs, their_grad)
    flops = 4 * grad.numel() * row.length / (1 + row.causal)
    moved = sum(tensor.nbytes for tensor in (grad, *inputs))
    return (
        Contest(rivals, 3.5 * flops, 3 * moved)
        if row.id[0] == "T"
        else Contest(rivals, flops, moved)
    )


def cases() -> Iterator[Case]:
    kinds = {"A": "forward", "T": "forward and backward", "D": "decode"}
    layouts = {"A": ("varlen", "paged"), "T": ("varlen",), "D": ("paged",)}
    words = {"varlen": "end to end", "paged": f"in pages of {_PAGE_SIZE}"}
    for row in _ROWS:
        shape = f"{row.batch} x {row.length} x {row.heads}/{row.kv_heads} x {row.size}"
        work = f"{kinds[row.id[0]]} {dtype_name(row.dtype)}, {shape}" + ", causal" * row.causal
        yield Case(row.id, row.device, work, partial(_contest, row, ""))
        for layout in layouts[row.id[0]]:
            yield Case(
                f"{row.id}-{layout}",
                row.device,
                f"{row.id} {words[layout]}",
                partial(_contest, row, layout),
            )
