"""The linear algebra calls that `selftest` makes, each beside torch.linalg's."""

import math
from collections.abc import Callable, Collection, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ... import linalg
from ..case import Case


def _definite(noise: Tensor) -> Tensor:
    """Positive-definite matrices with a condition number below 3."""
    n = noise.shape[-1]
    return torch.eye(n, device=noise.device) + (noise + noise.mT) / (8 * math.sqrt(n))


def _eigh(module: Any, noise: Tensor) -> Tensor:
    # The top vector's value is set apart, so that its projector is well-conditioned.
    values, vectors = module.eigh(_definite(noise) + 1 / noise.shape[-1])
    top = vectors[..., -1:]
    result: Tensor = top * top.mT * values[..., None, :]
    return result


def _cholesky(module: Any, noise: Tensor) -> Tensor:
    result: Tensor = module.cholesky(_definite(noise))
    return result


def _solve(module: Any, noise: Tensor, b: Tensor) -> Tensor:
    result: Tensor = module.solve(_definite(noise).flip(-2), b)
    return result


def cases(families: Collection[str]) -> Iterator[Case]:
    if "linalg" not in families:
        return
    # The larger order is one for cuSOLVER on CUDA, and for torch on the CPU.
    for n in (9, 70):
        square, sides = (19, n, n), (19, n, 2)
        uses: list[tuple[str, Callable[..., Tensor], tuple[tuple[int, ...], ...]]] = [
            ("eigh", _eigh, (square,)),
            ("cholesky", _cholesky, (square,)),
            ("solve", _solve, (square, sides)),
        ]
        for name, use, shapes in uses:
            yield Case(
                f"linalg.{name}, {n} by {n}",
                shapes,
                partial(use, linalg),
                partial(use, torch.linalg),
                dtypes=(torch.float32, torch.float64),
            )
