"""Makes a matrix that holds NaN or infinity fail in torch.linalg as it does in our own kernels.

LAPACK promises nothing for one, and may return values with no error.
"""

import cmath

import torch
from torch import Tensor
from torch.compiler import is_compiling

from ..._core import modes
from .operators import EIGH


def is_free_to_read(a: Tensor) -> bool:
    if is_compiling() or modes.is_transformed() or torch.overrides.has_torch_function((a,)):
        return False
    return type(a) is Tensor and a.is_cpu


def _is_plainly_finite(a: Tensor) -> bool:
    """The usual case, in one pass."""
    return is_free_to_read(a) and cmath.isfinite(a.detach().sum().item())


def _bad_rows(a: Tensor) -> Tensor:
    return (~a.detach().isfinite()).tril().any(-1, keepdim=True)


def for_eigh(a: Tensor, lower: Tensor, with_vectors: bool) -> Tensor:
    """`a`, unless the lower triangle of its view `lower` is not finite."""
    if _is_plainly_finite(a):
        return a
    # Our operator raises for a 1 by 1 matrix of NaN, inside any transform and in a compiled graph.
    # Using its result keeps it in the graph.
    marks = torch.where(_bad_rows(lower).any(-2, keepdim=True), torch.nan, 0.0)
    marks = marks.to("meta" if a.is_meta else "cpu", torch.float32)
    return a - EIGH(marks, with_vectors)[0].unsqueeze(-1).to(a.device)


def for_cholesky(a: Tensor, upper: bool) -> Tensor:
    """`a`, with -1 throughout each row that is not finite, whose minor is then not positive."""
    if _is_plainly_finite(a):
        return a
    return a.masked_fill(_bad_rows(a.mT).mT if upper else _bad_rows(a), -1)
