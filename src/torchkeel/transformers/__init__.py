"""Attention and experts for Hugging Face transformers.

Call `register()`, then pass `attn_implementation="torchkeel"` and, for a mixture of experts,
`experts_implementation="torchkeel"`.
"""

import importlib
from functools import partial

from . import _batching, _experts, _unused
from ._attention import attention
from ._mask import make_mask

__all__ = ["register"]

_OLDEST = (5, 17)


def register() -> None:
    """Adds attention, its mask function and the experts to transformers, as "torchkeel".

    From then on, a model that is built with one of them but can't call it says so when it is run.

    Raises:
        ImportError: transformers is missing or too old.
    """
    needed = "torchkeel.transformers needs transformers {}.{} or later".format(*_OLDEST)
    remedy = "Run `pip install -U transformers`."
    try:
        library = importlib.import_module("transformers")
    except ImportError as error:
        raise ImportError(f"{needed}. {remedy}") from error
    if tuple(map(int, library.__version__.split(".")[:2])) < _OLDEST:
        raise ImportError(f"{needed}, found {library.__version__}. {remedy}")
    masks, mixtures, batching = (
        importlib.import_module(f"transformers.{name}")
        for name in ("masking_utils", "integrations.moe", "generation.continuous_batching")
    )
    library.AttentionInterface.register("torchkeel", attention)
    mask_function = partial(make_mask, masks.sdpa_mask, masks.eager_mask)
    library.AttentionMaskInterface.register("torchkeel", mask_function)
    _unused.watch(library.PreTrainedModel)
    _batching.admit(batching.ContinuousBatchingManager)
    _experts.learn_options(mixtures.use_experts_implementation)
    mixtures.ExpertsInterface.register("torchkeel", _experts.experts)
