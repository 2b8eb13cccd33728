"""Batches of small matrices. torch's other forms of these functions come through the same three."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from .. import linalg
from .route import Route

_LARGEST = 32


def _fewer_than(matrices: int) -> Callable[..., bool]:
    return lambda a, *others: math.prod(a.shape[:-2]) < matrices


def _objection(a: Tensor, *others: object, **options: object) -> str | None:
    if a.dtype not in (torch.float32, torch.float64) or a.dim() < 2 or a.shape[-1] > _LARGEST:
        return f"the matrices are complex, or larger than {_LARGEST} by {_LARGEST}"
    return None


def _eigh_objection(a: Tensor, *others: object) -> str | None:
    # A GPU takes as long over one matrix as over hundreds, and longer than torch unless it is tiny.
    is_few = a.is_cuda and a.dim() >= 2 and a.shape[-1] > 4 and math.prod(a.shape[:-2]) < 1024
    return _objection(a) or ("torch is as fast on so few matrices" if is_few else None)


def _eigh(a: Tensor, triangle: str = "L", with_vectors: bool = True) -> tuple[Tensor, Tensor]:
    if with_vectors:
        return (*linalg.eigh(a.detach(), triangle),)
    return linalg.eigvalsh(a.detach(), triangle), a.new_empty(0)


def _cholesky(a: Tensor, **options: bool) -> tuple[Tensor, Tensor]:
    factor, info = linalg.cholesky_ex(a.detach(), **options)  # type: ignore[arg-type]
    # Compiled code counts on torch's layout, which is by columns.
    return factor.mT.contiguous().mT, info


def _solve(a: Tensor, b: Tensor, **options: bool) -> tuple[Tensor, Tensor]:
    return (*linalg.solve_ex(a, b, **options),)  # type: ignore[arg-type]


def _solve_objection(a: Tensor, b: Tensor, **options: bool) -> str | None:
    reason = _objection(a)
    return reason or (
        "torch is as fast with this many columns" if math.prod(b.shape[-1:]) > _LARGEST else None
    )


ROUTES = (
    Route("linalg.eigh", "_linalg_eigh", _fewer_than(64), _eigh_objection, _eigh),
    Route("linalg.cholesky", "linalg_cholesky_ex", _fewer_than(256), _objection, _cholesky),
    Route(
        "linalg.solve",
        "linalg_solve_ex",
        _fewer_than(256),
        _solve_objection,
        _solve,
        is_composite=True,
    ),
)
