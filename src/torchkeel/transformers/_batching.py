"""Continuous batching, in which one row holds the new tokens of many requests."""

import functools
from typing import Any

from torch import Tensor

from ._keywords import refuse
from ._plan import Call


def admit(manager: Any) -> None:
    """The manager would swap any attention but transformers' own for another, or refuse it."""
    original = manager.switch_to_cb_friendly_attn
    if getattr(original, "admits_torchkeel", False):
        return

    @functools.wraps(original)
    def switch(self: Any, model: Any, *args: Any, **options: Any) -> None:
        if model.config._attn_implementation != "torchkeel":
            original(self, model, *args, **options)
        elif getattr(model.config.get_text_config(), "attention_chunk_size", None):
            raise refuse("chunked attention in continuous batching")

    vars(switch)["admits_torchkeel"] = True
    manager.switch_to_cb_friendly_attn = switch


def prepare(
    module: Any, key: Tensor, value: Tensor, more: dict[str, Any]
) -> tuple[Tensor, Tensor, Call]:
    """Each request's keys and values end to end, and the call that attends to them."""
    width = getattr(module.config, "sliding_window", None)
    kinds = getattr(module.config, "layer_types", None)
    usual = "sliding_attention" if width else "full_attention"
    kind = kinds[module.layer_idx] if kinds else usual
    k_starts, cache = more["cu_seq_lens_k"], more.get("cache")
    if "max_seqlen_k" in more:  # In later releases of transformers, the layer has done this.
        assert cache is not None
        indices = more["read_index"], more["write_index"]
        stored = cache.update(key, value, module.layer_idx, *indices)
        key, value = (tensor.transpose(0, 1)[None] for tensor in stored)
        k_starts = k_starts[kind] if isinstance(k_starts, dict) else k_starts
    if isinstance(k_starts, dict) or more.get("block_table") is not None:
        raise refuse(f"the paged cache that {type(module).__name__} hands over")
    window = width - 1 if width and kind == "sliding_attention" else None, 0
    call = {"cu_seqlens_q": more["cu_seq_lens_q"], "cu_seqlens_k": k_starts, "window": window}
    return key, value, call
