"""PyTorch kernels that are built once and run on every torch release."""

import importlib
from typing import TYPE_CHECKING

from . import flash_attn, transformers
from ._core.native import UnsupportedError
from ._version import __version__
from .grouped import grouped_bmm, grouped_mm, grouped_outer

__all__ = [
    "UnsupportedError",
    "__version__",
    "flash_attn",
    "grouped_bmm",
    "grouped_mm",
    "grouped_outer",
    "linalg",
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
