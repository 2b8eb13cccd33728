"""PyTorch kernels that are built once and run on every torch release."""

from . import flash_attn, transformers
from ._native import UnsupportedError
from ._version import __version__
from .grouped import grouped_bmm, grouped_mm, grouped_outer

__all__ = [
    "UnsupportedError",
    "__version__",
    "flash_attn",
    "grouped_bmm",
    "grouped_mm",
    "grouped_outer",
    "transformers",
]
