"""The grouped products that `selftest` checks."""

from collections.abc import Callable, Collection, Iterator
from functools import partial

import torch
from torch import Tensor

from ...grouped import grouped_bmm, grouped_mm, grouped_outer
from ..case import NARROW, Case


def _grouped(label: str, **lengths: int) -> Iterator[Case]:
    # An empty group, one of more than a tile, and rows past the last offset.
    ends, sizes = torch.tensor([3, 3, 140]), {"g": 3, "b": 2, **lengths}

    def run(op: Callable[..., Tensor], left: Tensor, right: Tensor) -> Tensor:
        return op(left, right, offs=ends.to(left.device))

    def define(equation: str, left: Tensor, right: Tensor) -> Tensor:
        group_of_row = torch.searchsorted(ends, torch.arange(sizes["r"]), right=True)
        member = group_of_row[:, None] == torch.arange(sizes["g"])
        return torch.einsum(f"rg,{equation}", member.double(), left, right)

    for name, op, equation in [
        ("grouped_mm", grouped_mm, "rk,gkn->rn"),
        ("grouped_mm, weight gradient", grouped_mm, "kr,rn->gkn"),
        ("grouped_bmm", grouped_bmm, "rbk,gbnk->rbn"),
        ("grouped_outer", grouped_outer, "rbn,rbk->gbnk"),
    ]:
        words = equation.partition("->")[0].split(",")
        shapes = tuple(tuple(sizes[letter] for letter in word) for word in words)
        yield Case(name + label, shapes, partial(run, op), partial(define, equation))


def _of_int8(x: Tensor, w: Tensor, by_hand: bool = False) -> Tensor:
    stored = (w * 16).round().to(torch.int8)
    scale = 2.0 ** -torch.arange(2.0, 2 + len(w), device=w.device)
    if by_hand:
        return (x.view(len(w), -1, x.shape[1]) @ (stored * scale[:, None, None]).double()).flatten(
            0, 1
        )
    offs = torch.arange(1, len(w) + 1, device=w.device) * len(x) // len(w)
    return grouped_mm(x, stored, offs=offs, w_scale=scale)


def cases(families: Collection[str]) -> Iterator[Case]:
    if "grouped_gemm" in families:
        yield from _grouped("", r=150, k=72, n=40)
        # The Xe kernels take only multiples of 32.
        yield from _grouped(", aligned", r=160, k=96, n=64)
    if "grouped_gemm" in families and "eight_bits" in families:
        shapes, by_hand = ((150, 72), (3, 72, 40)), partial(_of_int8, by_hand=True)
        yield Case("grouped_mm, int8 weights", shapes, _of_int8, by_hand, False, NARROW)
