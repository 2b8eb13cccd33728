"""PyTorch kernels that are built once and run on every torch release."""

import importlib
from typing import TYPE_CHECKING

from . import flash_attn, transformers
from ._core.native import UnsupportedError
from ._version import __version__
from .attend import attention
from .grouped import grouped_bmm, grouped_mm, grouped_outer
from .masks import BlockMask, block_mask
from .mixtures import experts, group_by
from .routing import disable, enable, routed
from .sdpa import scaled_dot_product_attention

__all__ = [
    "BlockMask",
    "UnsupportedError",
    "__version__",
    "attention",
    "block_mask",
    "disable",
    "enable",
    "experts",
    "flash_attn",
    "group_by",
    "grouped_bmm",
    "grouped_mm",
    "grouped_outer",
    "linalg",
    "routed",
    "scaled_dot_product_attention",
    "transformers",
]

if TYPE_CHECKING:
    from . import linalg
else:

    def __getattr__(name):
        """Imports `linalg` at first use."""
        if name == "linalg":
            return importlib.import_module(f"{__name__}.{name}")
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
