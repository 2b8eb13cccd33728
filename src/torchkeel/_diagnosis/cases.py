"""The calls that `selftest` makes, each with its definition in plain torch."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from ..grouped import grouped_bmm, grouped_mm, grouped_outer


@dataclass(frozen=True)
class Case:
    name: str
    shapes: tuple[tuple[int, ...], ...]
    op: Callable[..., Tensor]
    reference: Callable[..., Tensor]
    differentiable: bool = True
    dtypes: tuple[torch.dtype, ...] = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def _grouped() -> Iterator[Case]:
    # An empty group, one of more than a tile, and rows past the last offset.
    ends, sizes = torch.tensor([3, 3, 140]), {"g": 3, "r": 150, "b": 2, "k": 72, "n": 40}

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
        yield Case(name, shapes, partial(run, op), partial(define, equation))


def cases(families: Collection[str]) -> Iterator[Case]:
    if "grouped_gemm" in families:
        yield from _grouped()
