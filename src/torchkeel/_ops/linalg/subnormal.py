"""Keeps subnormal pivots from a LAPACK that gives NaN for them, as OpenBLAS and NVPL do."""

import torch
from torch import Tensor

from .arguments import are_vectors
from .checked import Pair
from .not_finite import is_free_to_read

_TAKES_ANY_PIVOT: bool = torch.backends.mkl.is_available()  # type: ignore[no-untyped-call]


def for_solve(a: Tensor, b: Tensor) -> Pair:
    """The same systems. Each with a tiny row or column is scaled by a power of two, exactly."""
    if _TAKES_ANY_PIVOT or a.is_complex() or b.dtype != a.dtype or not b.is_cpu or b.dim() == 0:
        return a, b
    limits = torch.finfo(a.dtype)
    tiny, vast = limits.tiny**0.5, limits.max**0.5
    if is_free_to_read(a) and (a.detach().diagonal(0, -2, -1).abs() >= tiny).all():
        return a, b
    sizes = a.detach().abs()
    small = sizes < tiny
    is_needed = (small.all(-1) | small.all(-2)).any(-1)
    could_overflow = (sizes > vast).flatten(-2).any(-1) | (b.detach().abs() > vast).any()
    scale = a.new_ones(a.shape[:-2]).masked_fill(is_needed & ~could_overflow, 1 / limits.eps)
    for_rows = scale.unsqueeze(-1)
    for_matrices = for_rows.unsqueeze(-1)
    return a * for_matrices, b * (for_rows if are_vectors(a, b) else for_matrices)
