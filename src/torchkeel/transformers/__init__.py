"""Attention and experts for Hugging Face transformers.

Call `register()`, then pass `attn_implementation="torchkeel"` and, for a mixture of experts,
`experts_implementation="torchkeel"`.
"""

import contextlib
import importlib
from typing import Any

import torch

from . import _experts, _unused
from ._attention import attention
from ._rules import make_mask

__all__ = ["register"]


def register() -> None:
    """Adds attention, its mask function and the experts to transformers, as "torchkeel".

    From then on, a model that is built with one of them but can't call it raises UnsupportedError
    when it is run.

    Raises:
        ImportError: transformers is missing, or too old to take a mask function.
    """
    try:
        library = importlib.import_module("transformers")
        attentions, masks = library.AttentionInterface, library.AttentionMaskInterface
    except (ImportError, AttributeError) as error:
        raise ImportError(
            "torchkeel.transformers needs transformers 5. Run `pip install -U transformers`."
        ) from error
    # Both choose their route by the values in a mask, which no graph can hold.
    uncompiled: Any = torch.compiler.disable
    attentions.register("torchkeel", uncompiled(attention))
    masks.register("torchkeel", uncompiled(make_mask))
    _unused.watch(library.PreTrainedModel)
    with contextlib.suppress(ImportError, AttributeError):  # attention came earlier than experts
        mixtures = importlib.import_module("transformers.integrations.moe")
        _experts.learn_options(mixtures.use_experts_implementation)
        mixtures.ExpertsInterface.register("torchkeel", _experts.experts)
