"""The models of transformers that depart from its interface for attention."""

import copy
from typing import Any

# These ask whether their mask is a tensor, or None, so they get eager attention's own.
NEED_EAGERS_MASK = ("deepseek_v4", "informer")
# These say that they are causal, but eager attention, the only one that they have, sees every key.
NOT_CAUSAL = ("BridgeTowerSelfAttention",)


def adapt(model: Any) -> None:
    """MiniMax M3 withholds its mask, padding and all, unless its indexer takes us for eager."""
    for part in model.modules():
        if type(part).__name__ == "MiniMaxM3VLIndexer" and hasattr(part, "config"):
            part.config = copy.copy(part.config)
            part.config._attn_implementation_internal = "eager"
