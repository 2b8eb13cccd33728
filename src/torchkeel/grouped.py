"""Grouped matrix products, in which each group of rows has a matrix of its own.

`offs` holds each group's end row, as int32 or int64 on the data's device. Rows past the last offset
give zeros, in outputs and in gradients, and so do empty groups. The three ops are each other's
gradients, so they can be differentiated to any order. An offset that is out of order or range
raises on the CPU, and on a GPU gives NaN for all that it touches.
"""

import torch
from torch import Tensor
from torch.nn import functional

from ._core import modes
from ._ops.grouped.operators import BMM, MM, OUTER, SCALED

_BYTES = torch.float8_e4m3fn, torch.float8_e5m2, torch.int8


def grouped_mm(
    x: Tensor,
    w: Tensor,
    *,
    offs: Tensor | None = None,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    x_scale: Tensor | None = None,
    w_scale: Tensor | None = None,
) -> Tensor:
    """Multiplies each group's rows by that group's matrix, as a mixture-of-experts layer does.

    | x | w | offs cuts | result |
    |---|---|---|---|
    | `[rows, k]` | `[groups, k, n]` | rows | `[rows, n]` |
    | `[k, rows]` | `[rows, n]` | rows | `[groups, k, n]`, a weight gradient |
    | `[groups, m, k]` | `[k, columns]` | columns | `[m, columns]` |
    | `[groups, m, k]` | `[groups, k, n]` | nothing: leave it out | `[groups, m, n]` |

    Args:
        x, w: each may be stored either way round.
        offs: `[groups]`, where each group ends.
        bias: `[groups, n]`, which is added to each row of a group's result. For the third form it
            is `[columns]`.
        out_dtype: by default that of `x`. A wider one also widens the operands, and takes longer.
        w_scale: in the first form `w` may be float8_e4m3fn, float8_e5m2 or int8. This is what its
            elements are multiplied by, in float32: `[groups]`, `[groups, n]`, or one for each
            block of 128 by 128, `[groups, k / 128, n / 128]` rounded up. Only `x` and `bias` then
            have a gradient.
        x_scale: likewise where `x` has 8 bits too: `[rows]`, or `[rows, k / 128]` rounded up. The
            result is then bfloat16 by default.

    Raises:
        RuntimeError: shapes, dtypes or devices disagree, or offsets on the CPU are out of order.
        UnsupportedError: this build has no kernel for the device or the dtype.
    """
    has_bytes = w_scale is not None or x_scale is not None or getattr(w, "dtype", None) in _BYTES
    if bias is None and out_dtype is None and offs is not None and not (has_bytes or _is_stack(x)):
        return MM.product(x, w, offs)
    if out_dtype is not None and not out_dtype.is_floating_point:
        raise RuntimeError(
            f"grouped_mm: out_dtype must be a floating-point type, found {out_dtype}."
        )
    if has_bytes:
        out = _scaled_product(x, w, offs, x_scale, w_scale, out_dtype)
    else:
        if out_dtype is not None and x.dtype == w.dtype:
            x, w = (operand.to(torch.promote_types(x.dtype, out_dtype)) for operand in (x, w))
        out = _product(x, w, offs)
    if bias is not None:
        out = out + _bias_of_rows(bias, out, offs, _is_stack(x)).to(out.dtype)
    return out if out_dtype is None else out.to(out_dtype)


def _is_stack(operand: object) -> bool:
    return isinstance(operand, Tensor) and operand.dim() == 3


def _product(x: Tensor, w: Tensor, offs: Tensor | None) -> Tensor:
    if (offs is None) != (_is_stack(x) and _is_stack(w)):
        raise RuntimeError(
            "grouped_mm: offs cuts an operand of two dimensions. Pass it unless x and w both have "
            "three, and only then leave it out."
        )
    if offs is not None:
        return MM.product(w.mT, x.mT, offs).mT if _is_stack(x) else MM.product(x, w, offs)
    groups, rows, _ = x.shape
    ends = torch.arange(1, groups + 1, device=x.device) * rows
    return MM.product(x.flatten(0, 1), w, ends).view(groups, rows, w.shape[2])


def _scaled_product(
    x: Tensor,
    w: Tensor,
    offs: Tensor | None,
    x_scale: Tensor | None,
    w_scale: Tensor | None,
    out_dtype: torch.dtype | None,
) -> Tensor:
    given = {"x": x, "w": w, "offs": offs, "x_scale": x_scale, "w_scale": w_scale}
    for name, value in given.items():
        if not isinstance(value, Tensor) and not (value is None and name.endswith("scale")):
            raise TypeError(f"grouped_mm: {name} must be a tensor, found {type(value).__name__}.")
    (x,) = modes.autocast_inputs(x)
    dtype = x.dtype
    if x.itemsize == 1:
        dtype = torch.float16 if out_dtype == torch.float16 else torch.bfloat16
    if out_dtype is not None and out_dtype.itemsize > 1 and out_dtype != dtype:
        dtype = torch.float32
    return SCALED(x, w, offs, x_scale, w_scale, dtype)


def _bias_of_rows(bias: Tensor, out: Tensor, offs: Tensor | None, cuts_columns: bool) -> Tensor:
    """What to add to `out`. Whatever lies past the last offset stays 0."""
    groups = out.shape[0] if offs is None else offs.shape[0]
    cuts_columns = cuts_columns and offs is not None
    wanted = (out.shape[-1],) if cuts_columns else (groups, out.shape[-1])
    if bias.shape != wanted:
        raise RuntimeError(f"grouped_mm: bias must be {list(wanted)}, found {list(bias.shape)}.")
    if offs is None or out.dim() == 3:
        return bias[:, None]
    places = torch.arange(out.shape[int(cuts_columns)], device=out.device, dtype=offs.dtype)
    group = torch.searchsorted(offs.contiguous(), places, right=True)
    if cuts_columns:
        return bias.masked_fill(group == groups, 0)
    return functional.pad(bias, (0, 0, 0, 1))[group]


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
