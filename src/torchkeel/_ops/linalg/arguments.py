"""torch.linalg's rules for arguments: which calls are ours, broadcasting, and `out`."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ..._core import modes
from ..._core.native import UnsupportedError
from .checked import Pair
from .operators import SOLVE

LARGEST_ON_CPU = 32  # as in csrc/common/linalg/problem.h
KERNEL_DTYPES = (torch.float32, torch.float64)


def matrices(op: str, name: str, value: Tensor) -> Tensor:
    """`value` as a kernel should see it: under autocast, 16-bit input becomes float32."""
    if not isinstance(value, Tensor):
        raise TypeError(f"linalg.{op}: {name} must be a tensor, found {type(value).__name__}.")
    if value.is_nested:
        raise UnsupportedError(
            f"linalg.{op}: {name} is a nested tensor. Call it on each of {name}.unbind()."
        )
    if value.dtype in KERNEL_DTYPES or not value.is_floating_point():
        return value
    return value.float() if modes.autocasts(value) else value


def goes_to_torch(op: str, a: Tensor) -> bool:
    shape = a.shape
    if len(shape) < 2:
        raise RuntimeError(
            f"linalg.{op}: The input tensor A must have at least 2 dimensions, found {list(shape)}."
        )
    if shape[-2] != shape[-1]:
        raise RuntimeError(
            f"linalg.{op}: A must be batches of square matrices, "
            f"but they are {shape[-2]} by {shape[-1]} matrices."
        )
    if a.dtype in KERNEL_DTYPES:
        return a.is_cpu and shape[-1] > LARGEST_ON_CPU
    if a.is_complex():
        return True
    raise UnsupportedError(
        f"linalg.{op}: A must be float32, float64 or complex, found {a.dtype}. "
        "Convert it with .float()."
    )


def lower_triangle(op: str, a: Tensor, uplo: str) -> Tensor:
    """A view of `a` whose lower triangle is the one that `uplo` names."""
    if uplo in ("L", "l"):
        return a
    if uplo in ("U", "u"):
        return a.mT
    raise RuntimeError(f"linalg.{op}: Expected UPLO argument to be 'L' or 'U', but got {uplo}")


def are_vectors(a: Tensor, b: Tensor) -> bool:
    return b.dim() == 1 or (b.dim() == a.dim() - 1 and b.shape == a.shape[:-1])


def solve_any(op: str, a: Tensor, b: Tensor, left: bool, check: int) -> Pair:
    """Solves from either side, for a B that is vectors or matrices."""
    if b.dim() == 0:
        raise RuntimeError(f"linalg.{op}: The input tensor B must have at least 1 dimension.")
    vectors = are_vectors(a, b)
    if vectors:
        b = b.unsqueeze(-1)
    n = a.shape[-1]
    if b.shape[-2 if left else -1] != n:
        raise RuntimeError(
            f"linalg.{op}: Incompatible shapes of A and B for the equation "
            f"{'AX' if left else 'XA'} = B ({n}x{n} and {b.shape[-2]}x{b.shape[-1]})"
        )
    if left:
        x, info = _solve_broadcast(a, b, check)
        return x.squeeze(-1) if vectors else x, info
    if vectors:
        raise RuntimeError(f"linalg.{op}: left=False takes no vector. Use B.unsqueeze(-2).")
    x, info = _solve_broadcast(a.mT, b.mT, check)
    return x.mT, info


def _solve_broadcast(a: Tensor, b: Tensor, check: int) -> Pair:
    """The Bs that share a matrix become more columns of one B, so no matrix is copied."""
    own = a.shape[:-2]
    if b.shape[:-2] == own:
        return SOLVE(a, b, check)
    # torch.broadcast_shapes would import sympy.
    b = torch.broadcast_tensors(b, a.new_empty(1).expand(*own, 1, 1))[0]  # type: ignore[no-untyped-call]
    rank = b.dim() - 2
    padded = (1,) * (rank - len(own)) + tuple(own)
    shared = [dim for dim in range(rank) if padded[dim] != b.shape[dim]]
    behind_rows = [rank + 1 - len(shared) + i for i in range(len(shared))]
    moved = b.movedim(shared, behind_rows)
    sides = math.prod(moved.shape[rank + 1 - len(shared) :])
    x, info = SOLVE(a, moved.reshape(*a.shape[:-1], sides), check)
    return x.reshape(moved.shape).movedim(behind_rows, shared), info


def _share_storage(a: Tensor, b: Tensor) -> bool:
    if torch.compiler.is_compiling() or modes.is_transformed() or a.is_meta:
        return False
    return a.untyped_storage() is b.untyped_storage()


def write(op: str, results: Sequence[Tensor], out: Sequence[Tensor]) -> tuple[Tensor, ...]:
    """Copies each result into its tensor of `out`, which is resized to fit."""
    if isinstance(out, Tensor) or len(out) != len(results):
        raise TypeError(f"linalg.{op}: out must be a tuple of {len(results)} tensors.")
    for result, target in zip(results, out, strict=True):
        if (target.dtype, target.device) != (result.dtype, result.device):
            raise RuntimeError(
                f"linalg.{op}: out must be {result.dtype} on {result.device}, "
                f"found {target.dtype} on {target.device}."
            )
        if result.requires_grad or (target.requires_grad and torch.is_grad_enabled()):
            raise RuntimeError(
                f"linalg.{op}: functions with out=... arguments don't support automatic "
                "differentiation, but one of the arguments requires grad. Leave out `out`."
            )
    for result, target in zip(results, out, strict=True):
        (target if target.shape == result.shape else target.resize_(result.shape)).copy_(result)
    # Views of one buffer may interleave, so only the values can tell whether they overlap.
    if len(out) == 2 and _share_storage(*out) and not torch.equal(out[0], results[0]):
        raise RuntimeError(f"linalg.{op}: the tensors of out overlap. Give each its own memory.")
    return tuple(out)
