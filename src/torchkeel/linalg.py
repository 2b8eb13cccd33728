"""Batched linear algebra, with the signatures, batch rules, errors and gradients of torch.linalg.

float32 and float64 matrices up to 32 by 32 on the CPU, and up to 64 by 64 on a GPU, run on
torchkeel's kernels. Larger ones go to cuSOLVER on CUDA, and to torch.linalg on the CPU. Complex
input goes to torch.linalg. The kernels' library is loaded by the first call that needs it.

Every function raises `RuntimeError` for a bad shape or device. It raises `UnsupportedError` for any
other dtype, or if this build has no kernel for the device or its library can't be loaded.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ._core import modes
from ._ops.linalg import quick
from ._ops.linalg.arguments import goes_to_torch, lower_triangle, matrices, solve_any, write
from ._ops.linalg.checked import CHECKED, CHECKED_EX, UNCHECKED
from ._ops.linalg.not_finite import for_cholesky, for_eigh
from ._ops.linalg.operators import CHOLESKY, EIGH
from ._ops.linalg.subnormal import for_solve

__all__ = ["cholesky", "cholesky_ex", "eigh", "eigvalsh", "solve", "solve_ex"]

# torch's own named tuples, which its type hints leave out.
_TUPLES: Any = torch.return_types


def eigh(A: Tensor, UPLO: str = "L", *, out: Sequence[Tensor] | None = None) -> Any:
    """The eigenvalues of symmetric matrices in ascending order, and their eigenvectors.

    Args:
        A: `[*, n, n]`. Only the triangle that `UPLO` names, "L" or "U", is read.

    Returns:
        The named tuple `(eigenvalues, eigenvectors)`. Each vector is a column, of either sign.

    Raises:
        torch.linalg.LinAlgError: a matrix is not finite. The message says which.
    """
    A = matrices("eigh", "A", A)
    if goes_to_torch("eigh", A):
        A = for_eigh(A, lower_triangle("eigh", A, UPLO), True)
        return torch.linalg.eigh(A, UPLO, out=out)
    results = EIGH(lower_triangle("eigh", A, UPLO), True)
    return _TUPLES.linalg_eigh(results if out is None else write("eigh", results, out))


def eigvalsh(A: Tensor, UPLO: str = "L", *, out: Tensor | None = None) -> Tensor:
    """The eigenvalues of `eigh`. The vectors are found only if a derivative may need them."""
    A = matrices("eigvalsh", "A", A)
    if goes_to_torch("eigvalsh", A):
        A = for_eigh(A, lower_triangle("eigvalsh", A, UPLO), False)
        values: Tensor = torch.linalg.eigvalsh(A, UPLO, out=out)
        return values
    derived = (A.requires_grad and torch.is_grad_enabled()) or modes.is_transformed()
    values = EIGH(lower_triangle("eigvalsh", A, UPLO), derived)[0]
    return values if out is None else write("eigvalsh", [values], [out])[0]


def _cholesky(A: Tensor, upper: bool, check: int) -> tuple[Tensor, Tensor]:
    if not upper:
        return CHOLESKY(A, check)
    factor, info = CHOLESKY(A.mT, check)
    return factor.mT, info


def cholesky(A: Tensor, *, upper: bool = False, out: Tensor | None = None) -> Tensor:
    """The lower triangular `L` with `A = L @ L.mT`, or with `upper` its transpose.

    Args:
        A: `[*, n, n]`. Only the triangle that the result has is read.

    Raises:
        torch.linalg.LinAlgError: a matrix is not finite and positive-definite. The message says
            which.
    """
    A = matrices("cholesky", "A", A)
    if goes_to_torch("cholesky", A):
        factor: Tensor = torch.linalg.cholesky(for_cholesky(A, upper), upper=upper, out=out)
        return factor
    factor = _cholesky(A, upper, CHECKED)[0]
    return factor if out is None else write("cholesky", [factor], [out])[0]


def cholesky_ex(
    A: Tensor,
    *,
    upper: bool = False,
    check_errors: bool = False,
    out: Sequence[Tensor] | None = None,
) -> Any:
    """As `cholesky`, but neither raises nor waits for the GPU unless `check_errors` is set.

    Returns:
        The named tuple `(L, info)`. `info` is `[*]` of int32: 0, or the order of the first leading
        minor that is not positive-definite, in which case that item's `L` means nothing.
    """
    if not (upper or check_errors) and out is None and (found := quick.cholesky(A)):
        return _TUPLES.linalg_cholesky_ex(found)
    A = matrices("cholesky_ex", "A", A)
    if goes_to_torch("cholesky_ex", A):
        A = for_cholesky(A, upper)
        return torch.linalg.cholesky_ex(A, upper=upper, check_errors=check_errors, out=out)
    results = _cholesky(A, upper, CHECKED_EX if check_errors else UNCHECKED)
    return _TUPLES.linalg_cholesky_ex(
        results if out is None else write("cholesky_ex", results, out)
    )


def solve(A: Tensor, B: Tensor, *, left: bool = True, out: Tensor | None = None) -> Tensor:
    """The `X` with `A @ X = B`, or with `left=False` the one with `X @ A = B`.

    Args:
        A: `[*, n, n]`.
        B: `[*, n, k]`, whose batch broadcasts with A's. One of shape `[n]` or `A.shape[:-1]` is
            taken as vectors, and so is `X`.

    Raises:
        torch.linalg.LinAlgError: a matrix is exactly singular. The message says which.
    """
    A, B = matrices("solve", "A", A), matrices("solve", "B", B)
    if goes_to_torch("solve", A):
        x: Tensor = torch.linalg.solve(*for_solve(A, B), left=left, out=out)
        return x
    x = solve_any("solve", A, B, left, CHECKED)[0]
    return x if out is None else write("solve", [x], [out])[0]


def solve_ex(
    A: Tensor,
    B: Tensor,
    *,
    left: bool = True,
    check_errors: bool = False,
    out: Sequence[Tensor] | None = None,
) -> Any:
    """As `solve`, but neither raises nor waits for the GPU unless `check_errors` is set.

    Returns:
        The named tuple `(result, info)`. `info` has A's batch shape: 0, or the place of the first
        zero pivot counted from 1, in which case that item's result means nothing.
    """
    A, B = matrices("solve_ex", "A", A), matrices("solve_ex", "B", B)
    if goes_to_torch("solve_ex", A):
        A, B = for_solve(A, B)
        return torch.linalg.solve_ex(A, B, left=left, check_errors=check_errors, out=out)
    results = solve_any("solve_ex", A, B, left, CHECKED_EX if check_errors else UNCHECKED)
    return _TUPLES.linalg_solve_ex(results if out is None else write("solve_ex", results, out))
