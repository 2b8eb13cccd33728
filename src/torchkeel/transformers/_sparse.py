"""Layers that choose some keys for each query, and hand over their indices."""

from typing import Any

import torch
from torch import Tensor

from ._keywords import refuse


def narrowed(module: Any, query: Tensor, key: Tensor, mask: Any, more: dict[str, Any]) -> Any:
    """The mask, which also hides any keys that weren't chosen, as it would for eager attention."""
    indices, blocks = more.get("indices"), more.get("block_indices")
    if indices is None and blocks is None:
        return mask
    name = "indices" if blocks is None else "block_indices"
    size = 1 if blocks is None else getattr(getattr(module, "indexer", None), "block_size", None)
    if (
        mask is None or size is None
    ):  # Nothing then says which keys are padding, or what a block is.
        raise refuse(f"the argument {name} of {type(module).__name__}")
    chosen: Tensor = more[name].long()
    chosen = chosen[:, None] if chosen.dim() == 3 else chosen
    keys = key.shape[2]
    count = -(-keys // size)
    chosen = chosen.masked_fill((chosen < 0) | (chosen > count), count)
    flags = torch.zeros(*chosen.shape[:-1], count + 1, dtype=torch.bool, device=chosen.device)
    flags = flags.scatter(-1, chosen, True).repeat_interleave(size, -1)[..., :keys]
    groups = flags.shape[1]
    flags = flags if groups == 1 else flags.repeat_interleave(query.shape[1] // groups, 1)
    if mask.dtype == torch.bool:
        return flags & mask[..., :keys]
    return torch.where(flags, mask[..., :keys], torch.finfo(mask.dtype).min)
