"""grouped_mm."""

import torch
from torch import Tensor

from ..grouped import grouped_mm
from .route import Route


def _is_small(x: Tensor, w: Tensor, *others: object) -> bool:
    return w.dim() < 2 or x.numel() * w.shape[-1] < (1 << 18 if x.is_cpu else 1 << 32)


def _objection(
    x: Tensor,
    w: Tensor,
    offs: Tensor | None = None,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> str | None:
    if offs is None or x.dim() != 2 or bias is not None or out_dtype not in (None, x.dtype):
        return "torch is as fast in this form"
    if w.shape[-1] * x.element_size() % 16:
        return "torch pads the rows of this result"
    return "torch is as fast with so few groups" if len(offs) < (4 if x.is_cpu else 64) else None


def _ours(x: Tensor, w: Tensor, offs: Tensor, *defaults: object) -> Tensor:
    # Autocast has had its say, if it has one on torch's operator.
    with torch.autocast(x.device.type, enabled=False):
        return grouped_mm(x.detach(), w.detach(), offs=offs)


ROUTES = (Route("grouped_mm", "_grouped_mm", _is_small, _objection, _ours),)
