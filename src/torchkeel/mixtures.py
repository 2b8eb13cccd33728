"""A mixture of experts, as two grouped products over tokens sorted by expert.

Nothing here waits for a GPU. An index below 0 or past the last expert marks a choice that is left
out, such as one that another process serves.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from .grouped import grouped_mm

__all__ = ["experts", "group_by"]


def group_by(index: Tensor, groups: int) -> tuple[Tensor, Tensor]:
    """Sorts the elements of an integer tensor, taken as flat, by their group.

    Returns:
        `order`, the elements' places group by group, and within a group as they came. Those that
        are left out come last. And `offs`, where in `order` each group ends, as `grouped_mm` takes.
    """
    if index.is_floating_point() or index.is_complex() or index.dtype == torch.bool:
        raise RuntimeError(f"group_by: index must hold integers, found {index.dtype}.")
    if groups < 0:
        raise ValueError(f"group_by: groups must be 0 or more, found {groups}.")
    flat = index.flatten().long()
    group, order = flat.masked_fill(flat < 0, groups).sort(stable=True)
    numbers = torch.arange(groups, device=index.device)
    return order, torch.searchsorted(group, numbers, right=True, out_int32=True)


def experts(
    x: Tensor,
    index: Tensor,
    weights: Tensor,
    up: Tensor,
    down: Tensor,
    *,
    activation: Callable[[Tensor], Tensor],
    up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    x_scale: Tensor | None = None,
    up_scale: Tensor | None = None,
    down_scale: Tensor | None = None,
) -> Tensor:
    """For each token, the weighted sum of `activation(x @ up[e]) @ down[e]` over its experts `e`.

    Args:
        x: `[tokens, width]`.
        index, weights: `[tokens, choices]`, each token's experts and their weights.
        up: `[experts, width, n]`, stored either way round.
        down: `[experts, hidden, width]`, likewise.
        activation: maps `[rows, n]` to `[rows, hidden]`, each row by itself.
        up_bias, down_bias: `[experts, n]` and `[experts, width]`.
        x_scale, up_scale, down_scale: for those of 8 bits, as `grouped_mm` takes them.

    Returns:
        `[tokens, width]`, of the dtype of `x`, or bfloat16 if that has 8 bits. Every
        floating-point argument has a gradient, but for those of 8 bits and their scales.
    """
    if x.dim() != 2 or index.dim() != 2 or len(index) != len(x) or weights.shape != index.shape:
        raise RuntimeError(
            f"experts: x must be [tokens, width], and index and weights [tokens, choices]; found "
            f"{list(x.shape)}, {list(index.shape)} and {list(weights.shape)}."
        )
    if up.dim() != 3 or down.dim() != 3 or len(up) != len(down):
        raise RuntimeError(
            f"experts: up and down must each hold a matrix for every expert; found "
            f"{list(up.shape)} and {list(down.shape)}."
        )
    for name, matrices, scale in ("up", up, up_scale), ("down", down, down_scale):
        if (matrices.itemsize == 1) != (scale is not None):
            raise RuntimeError(
                f"experts: {name} is {matrices.dtype}, so {name}_scale must be "
                f"{'given' if scale is None else 'left out'}. It is for weights of 8 bits."
            )
    order, offs = group_by(index, len(up))
    if x_scale is not None and x_scale.shape[:1] == x.shape[:1]:
        x_scale = spread(x_scale, order, index)
    elif x_scale is not None and x_scale.shape[:1] not in ((), (1,)):
        raise RuntimeError(
            f"experts: x_scale has shape {list(x_scale.shape)}, but must have a row for each of "
            f"the {len(x)} tokens."
        )
    rows = spread(x, order, index)
    rows = grouped_mm(rows, up, offs=offs, bias=up_bias, x_scale=x_scale, w_scale=up_scale)
    rows = grouped_mm(activation(rows), down, offs=offs, bias=down_bias, w_scale=down_scale)
    return combine(rows, order, weights).to(torch.bfloat16 if x.itemsize == 1 else x.dtype)


def spread(x: Tensor, order: Tensor, index: Tensor) -> Tensor:
    """A token's row for each of its choices, in that order."""
    return x[order // max(index.shape[1], 1)]


def combine(rows: Tensor, order: Tensor, weights: Tensor) -> Tensor:
    """The weighted sum of each token's rows, which are in that order."""
    by_token = (
        torch.empty_like(rows).index_copy_(0, order, rows).view(*weights.shape, rows.shape[1])
    )
    return (by_token * weights[..., None]).sum(1)
