"""Grouped matrix products, in which each group of rows has a matrix of its own.

`offs` holds each group's end row, as int32 or int64 on the data's device. Rows past the last offset
give zeros, in outputs and in gradients, and so do empty groups. The three ops are each other's
gradients, so they can be differentiated to any order. An offset that is out of order or range
raises on the CPU, and on a GPU gives NaN for all that it touches.
"""

from torch import Tensor

from ._ops.grouped.operators import BMM, MM, OUTER


def grouped_mm(x: Tensor, w: Tensor, *, offs: Tensor) -> Tensor:
    """Multiplies each group's rows by that group's matrix, as a mixture-of-experts layer does.

    Args:
        x: `[rows, k]`; or `[k, rows]` for a weight gradient.
        w: `[groups, k, n]`, stored either way round; or `[rows, n]` for a weight gradient.
        offs: `[groups]`, each group's end row.

    Returns:
        `[rows, n]`; or `[groups, k, n]` for a weight gradient.

    Raises:
        RuntimeError: shapes, dtypes or devices disagree, or offsets on the CPU are out of order.
        UnsupportedError: this build has no kernel for the device or the dtype.
    """
    return MM.product(x, w, offs)


def grouped_bmm(x: Tensor, w: Tensor, *, offs: Tensor) -> Tensor:
    """`out[r, b] = w[g, b] @ x[r, b]`, where row `r` belongs to group `g`.

    Args:
        x: `[rows, batch, k]`.
        w: `[groups, batch, m, k]`.
        offs: `[groups]`, each group's end row.

    Returns:
        `[rows, batch, m]`. Raises as `grouped_mm` does.
    """
    return BMM.product(x, w, offs)


def grouped_outer(a: Tensor, b: Tensor, *, offs: Tensor) -> Tensor:
    """`out[g, i]` is the sum of `outer(a[r, i], b[r, i])` over the rows `r` of group `g`.

    Args:
        a: `[rows, batch, m]`.
        b: `[rows, batch, k]`.
        offs: `[groups]`, each group's end row.

    Returns:
        `[groups, batch, m, k]`. Raises as `grouped_mm` does.
    """
    return OUTER.product(a, b, offs)
