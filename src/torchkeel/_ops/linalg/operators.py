"""Shapes and derivatives of eigh, cholesky and solve. The first two read A's lower triangle."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ..._core.operator import Arguments
from .checked import UNCHECKED, MatrixOperator, Pair


def _column_major(like: Tensor, cols: int) -> Tensor:
    """An output for each of `like`'s matrices, laid out as the kernels do it."""
    torch._check(  # type: ignore[no-untyped-call]
        like.dim() >= 2 and like.shape[-2] == like.shape[-1],
        lambda: f"linalg: A must be batches of square matrices, found shape {list(like.shape)}.",
    )
    return like.new_empty(*like.shape[:-2], cols, like.shape[-1]).mT


def _info(a: Tensor) -> Tensor:
    return a.new_empty(a.shape[:-2], dtype=torch.int32)


def _over_gaps(matrix: Tensor, values: Tensor) -> Tensor:
    """`matrix[i, j] / (values[j] - values[i])`, with zeros on the diagonal."""
    diagonal = torch.eye(values.shape[-1], dtype=torch.bool, device=values.device)
    gaps = values.unsqueeze(-2) - values.unsqueeze(-1)
    return (matrix / gaps.masked_fill(diagonal, 1)).masked_fill(diagonal, 0)


class _Eigh(MatrixOperator):
    """The option is whether to find the vectors, which every derivative needs."""

    def checks(self, option: int) -> bool:
        return True

    def fake(self, call: Arguments) -> Pair:
        a, with_vectors = call
        vectors = _column_major(a, a.shape[-1] if with_vectors else 0)
        return a.new_empty(a.shape[:-1]), vectors

    def keep(self, call: Arguments, results: Pair) -> tuple[Tensor, ...]:
        return results if call.vectors else (call.A,)

    def _decomposition(self, kept: Any) -> Any:
        """A program that was traced with no gradient in sight asked for no vectors."""
        return (kept[0], kept[1]) if len(kept) == 2 else self.plain(kept[0], True)

    def gradients(self, kept: Any, grads: Any, needed: Any) -> Mapping[str, Tensor | None]:
        (values, vectors), (of_values, of_vectors) = self._decomposition(kept), grads
        if of_vectors is None or len(kept) == 1:  # then it is finite for repeated eigenvalues too
            return {"A": (vectors * of_values.unsqueeze(-2)) @ vectors.mT}
        turn = vectors.mT @ of_vectors
        inner = _over_gaps((turn - turn.mT) / 2, values)
        if of_values is not None:
            inner = inner + torch.diag_embed(of_values)
        return {"A": vectors @ inner @ vectors.mT}

    def tangents(self, kept: Any, tangents: Any) -> tuple[Tensor, Tensor | None]:
        values, vectors = self._decomposition(kept)
        inner = vectors.mT @ tangents.A @ vectors
        of_vectors = vectors @ _over_gaps(inner, values) if len(kept) == 2 else inner[..., :0]
        return inner.diagonal(0, -2, -1).clone(), of_vectors


def _lower_half(matrix: Tensor) -> Tensor:
    """The lower triangle, with half of the diagonal."""
    return (matrix.tril() + matrix.tril(-1)) / 2


def _between_inverses(triangle: Tensor, matrix: Tensor, *, upper: bool) -> Tensor:
    """`inv(triangle) @ matrix @ inv(triangle).mT`."""
    matrix = torch.linalg.solve_triangular(triangle, matrix, upper=upper)
    result: Tensor = torch.linalg.solve_triangular(triangle.mT, matrix, upper=not upper, left=False)
    return result


class _Cholesky(MatrixOperator):
    def fake(self, call: Arguments) -> Pair:
        return _column_major(call.A, call.A.shape[-1]), _info(call.A)

    def keep(self, call: Arguments, results: Pair) -> tuple[Tensor, ...]:
        return results[:1]

    def gradients(self, kept: Any, grads: Any, needed: Any) -> Mapping[str, Tensor | None]:
        (factor,) = kept
        half = _lower_half(factor.mT @ grads[0])
        return {"A": _between_inverses(factor.mT, (half + half.mT) / 2, upper=True)}

    def tangents(self, kept: Any, tangents: Any) -> tuple[Tensor, Tensor | None]:
        (factor,) = kept
        return factor @ _lower_half(_between_inverses(factor, tangents.A, upper=False)), None


class _Solve(MatrixOperator):
    """A and B have the same batch shape. A derivative factors A again, so that none is stored."""

    def fake(self, call: Arguments) -> Pair:
        return _column_major(call.A, call.B.shape[-1]), _info(call.A)

    def keep(self, call: Arguments, results: Pair) -> tuple[Tensor, ...]:
        return call.A, results[0]

    def gradients(self, kept: Any, grads: Any, needed: Any) -> Mapping[str, Tensor | None]:
        a, x = kept
        of_b = self.plain(a.mT, grads[0], UNCHECKED)[0]
        return {"A": -of_b @ x.mT if needed.A else None, "B": of_b if needed.B else None}

    def tangents(self, kept: Any, tangents: Any) -> tuple[Tensor, Tensor | None]:
        (a, x), (of_a, change, _) = kept, tangents
        if of_a is not None:
            change = -of_a @ x if change is None else change - of_a @ x
        return self.plain(a, change, UNCHECKED)[0], None


EIGH = _Eigh("linalg_eigh")
CHOLESKY = _Cholesky("linalg_cholesky")
SOLVE = _Solve("linalg_solve")
