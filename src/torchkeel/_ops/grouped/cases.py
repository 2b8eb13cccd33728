"""The grouped products that `selftest` checks."""

from collections.abc import Callable, Collection, Iterator
from functools import partial

import torch
from torch import Tensor

from ...grouped import grouped_bmm, grouped_mm, grouped_outer
from ..case import Case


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


def cases(families: Collection[str]) -> Iterator[Case]:
    if "grouped_gemm" in families:
        yield from _grouped("", r=150, k=72, n=40)
        # The Xe kernels take only multiples of 32.
        yield from _grouped(", aligned", r=160, k=96, n=64)
