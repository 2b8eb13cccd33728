"""A call that `selftest` makes, with its definition in plain torch."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

NARROW = torch.float16, torch.bfloat16, torch.float32


@dataclass(frozen=True)
class Case:
    name: str
    shapes: tuple[tuple[int, ...], ...]
    op: Callable[..., Tensor]
    reference: Callable[..., Tensor]
    differentiable: bool = True
    dtypes: tuple[torch.dtype, ...] = (*NARROW, torch.float64)
