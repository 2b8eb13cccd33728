"""Every public function on tiny inputs with no gradient, where all its time is overhead."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import grouped
import linalg
import torch
from case import Case, Contest
from results import OURS
from timing import Work, wall_clock
from torch import Tensor
from torch.nn.functional import grouped_mm
from torch.nn.functional import scaled_dot_product_attention as sdpa

import torchkeel
from torchkeel import flash_attn

# For each function's name, its call and its peers' calls, of which the first takes every type.
_Pairs = dict[str, tuple[Work, dict[str, Work]]]


def _random(device: str, dtype: torch.dtype, *shape: int) -> Tensor:
    """The same values in every type."""
    values = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    return values.bfloat16().to(device, dtype)


def _attention(device: str, dtype: torch.dtype) -> _Pairs:
    """With one head, both layouts hold their elements in the same order."""
    qkv = _random(device, dtype, 1, 4, 3, 1, 64)
    kv, theirs = qkv[:, :, 1:], qkv.permute(2, 0, 3, 1, 4)
    (q, k, v), (their_q, their_k, their_v), their_kv = qkv.unbind(2), theirs, theirs[1:]
    flat_qkv, flat_kv, flat_q, flat_k, flat_v = (tensor[0] for tensor in (qkv, kv, q, k, v))
    starts = torch.tensor([0, 4], dtype=torch.int32, device=device)
    lengths = starts, starts, 4, 4

    def plain() -> Tensor:
        return sdpa(their_q, their_k, their_v)

    def from_kv() -> Tensor:
        return sdpa(their_q, *their_kv.unbind())

    def from_qkv() -> Tensor:
        return sdpa(*theirs.unbind())

    ours: dict[str, tuple[tuple[object, ...], Work]] = {
        "flash_attn_func": ((q, k, v), plain),
        "flash_attn_kvpacked_func": ((q, kv), from_kv),
        "flash_attn_qkvpacked_func": ((qkv,), from_qkv),
        "flash_attn_varlen_func": ((flat_q, flat_k, flat_v, *lengths), plain),
        "flash_attn_varlen_kvpacked_func": ((flat_q, flat_kv, *lengths), from_kv),
        "flash_attn_varlen_qkvpacked_func": ((flat_qkv, starts, 4), from_qkv),
        "flash_attn_with_kvcache": ((q, k, v), plain),
    }
    calls = {
        name: (partial(getattr(flash_attn, name), *inputs), peer)
        for name, (inputs, peer) in ours.items()
    }
    calls["attention"] = partial(torchkeel.attention, q, k, v), plain
    calls["scaled_dot_product_attention"] = (
        partial(torchkeel.scaled_dot_product_attention, *theirs),
        plain,
    )
    return {name: (call, {"torch SDPA": peer}) for name, (call, peer) in calls.items()}


def _grouped(device: str, dtype: torch.dtype) -> _Pairs:
    x, w = (_random(device, dtype, *shape) for shape in [(16, 1, 16), (2, 1, 16, 16)])
    offs, sizes = torch.tensor([8, 16], dtype=torch.int32, device=device), [8, 8]
    plain = x[:, 0], w[:, 0].mT
    return {
        "grouped_mm": (
            partial(torchkeel.grouped_mm, *plain, offs=offs),
            {
                "loop of mm": grouped.loop_rows(torch.mm, *plain, sizes),
                "torch grouped_mm": partial(grouped_mm, *plain, offs=offs),
            },
        ),
        "grouped_bmm": (
            partial(torchkeel.grouped_bmm, x, w, offs=offs),
            {"loop of bmm": grouped.loop_rows(torch.bmm, x, w.mT, sizes)},
        ),
        "grouped_outer": (
            partial(torchkeel.grouped_outer, x, x, offs=offs),
            {"loop of bmm": grouped.loop_outer(torch.bmm, x, x, sizes)},
        ),
    }


def _dtype(device: str) -> torch.dtype:
    return torch.float32 if device == "cpu" else torch.bfloat16


def pairs(device: str, dtype: torch.dtype | None = None) -> _Pairs:
    """Of attention and the grouped products."""
    dtype = dtype or _dtype(device)
    return _attention(device, dtype) | _grouped(device, dtype)


def _contest(device: str, name: str) -> Contest:
    def reference(dtype: torch.dtype) -> object:
        return next(iter(pairs(device, dtype)[name][1].values()))()

    if name in torchkeel.linalg.__all__:
        contest = linalg.plain_contest(name, linalg.inputs(name, device, 2, 3))
    else:
        ours, peers = pairs(device)[name]
        contest = Contest({OURS: ours, **peers}, _dtype(device), reference)
    return replace(contest, clock=partial(wall_clock, repeats=100), rounds=100)


def cases(device: str, tiny: bool) -> Iterator[Case]:
    works = [
        (
            [*flash_attn.__all__, "attention", "scaled_dot_product_attention"],
            "4 tokens, one head of 64",
        ),
        (["grouped_mm"], "2 groups, 16 rows, k 16, n 16"),
        (["grouped_bmm", "grouped_outer"], "2 groups, 16 rows, batch 1, m 16, k 16"),
        (torchkeel.linalg.__all__, "2 of 3 by 3"),
    ]
    for names, work in works:
        for name in names:
            yield Case(f"C-{name}", work, partial(_contest, device, name))
