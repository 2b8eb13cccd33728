"""The rotation itself. It is made of torch's operators, and has a gradient."""

import torch
from torch import Tensor


def _positions(x: Tensor, offsets: int | Tensor, starts: Tensor | None) -> Tensor:
    """Of each token: `[batch or 1, length]`, or `[tokens]`."""
    places = torch.arange(x.shape[-3], device=x.device)
    if starts is None:
        return places[None] + (offsets[:, None] if isinstance(offsets, Tensor) else offsets)
    sequence = (torch.searchsorted(starts.long(), places, right=True) - 1).clamp(0, len(starts) - 2)
    return (
        places - starts[sequence] + (offsets[sequence] if isinstance(offsets, Tensor) else offsets)
    )


def apply_rotary(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    seqlen_offsets: int | Tensor = 0,
    cu_seqlens: Tensor | None = None,
    max_seqlen: int | None = None,
    interleaved: bool = False,
    inplace: bool = False,
    conjugate: bool = False,
) -> Tensor:
    """Rotates the first `2 * cos.shape[1]` channels of `[batch, length, heads, size]`.

    With `cu_seqlens`, `x` is `[tokens, heads, size]`. `cos` and `sin` have a row for each position.
    """
    half, precise = cos.shape[-1], torch.promote_types(x.dtype, torch.float32)
    positions = _positions(x, seqlen_offsets, cu_seqlens)
    cos, sin = (table[positions].unsqueeze(-2).to(precise) for table in (cos, sin))
    sin = -sin if conjugate else sin
    pairs = torch.unflatten(x[..., : 2 * half], -1, (half, 2) if interleaved else (2, half))
    a, b = pairs.to(precise).unbind(along := -1 if interleaved else -2)
    turned = torch.stack([a * cos - b * sin, a * sin + b * cos], along).flatten(-2).to(x.dtype)
    if not inplace:
        return torch.cat([turned, x[..., 2 * half :]], -1) if 2 * half < x.shape[-1] else turned
    try:
        x[..., : 2 * half] = turned
    except RuntimeError:
        # Autograd lets nobody write to a leaf, or to one of the views that unbind made.
        if not x.requires_grad:
            raise
        result = torch.cat([turned, x[..., 2 * half :]], -1)
        x.data[..., : 2 * half] = turned.detach()
        return result
    return x
