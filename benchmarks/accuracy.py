"""How far a result may be from the exact one: not much further than torch's own is."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

# torch's result for a contest's inputs, converted to the given type.
Reference = Callable[[torch.dtype], object]

# The worst element's error varies more than the mean one's, so it gets this much more room.
_WORST = 4


def _errors(result: object, exact: object) -> Tensor:
    """For each tensor, the relative error in the 2-norm and in the largest element."""
    errors = []
    for found, expected in zip(tree_leaves(result), tree_leaves(exact), strict=True):
        expected = expected.flatten().double()
        error = found.flatten().double() - expected
        errors.append([float(error.norm(p) / expected.norm(p)) for p in (2, torch.inf)])
    return torch.tensor(errors, dtype=torch.float64)


class Bound:
    """In 16 bits an error is mostly the result's own rounding, and may be twice torch's.

    In a wider type it depends on the order of the sums, and may be eight times torch's. Since
    float64 can't show its own error, that is float32's, scaled by the ratio of their roundoffs.
    """

    def __init__(self, reference: Reference, dtype: torch.dtype) -> None:
        self.exact = reference(torch.float64)
        measured = torch.float32 if dtype == torch.float64 else dtype
        eps = torch.finfo(dtype).eps
        own = _errors(reference(measured), self.exact) * (eps / torch.finfo(measured).eps)
        # On a few elements, torch may be exact by chance.
        self.allowed = 2 * own.clamp(min=eps / 4) if dtype.itemsize == 2 else 8 * own.clamp(min=eps)
        self.allowed[:, 1] *= _WORST

    def share(self, result: object) -> float:
        """How much of the allowed error the result has, or NaN."""
        return float((_errors(result, self.exact) / self.allowed).max())
