"""Tells torch's FlopCounterMode what our operators cost.

Its module imports Triton, which is too slow for `import torchkeel`. So the formulas are handed over
at the first call under a dispatch mode, by which time a counter has its own copy of the table.
"""

import sys
from collections.abc import Callable
from typing import Any

from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

# Each takes an operator's arguments, and its results as `out_val`.
FORMULAS: dict[Any, Callable[..., int]] = {}


def announce() -> None:
    if module := sys.modules.get("torch.utils.flop_counter"):
        counters = (getattr(mode, "counter", None) for mode in _get_current_dispatch_mode_stack())
        for owner in (module, *(c for c in counters if isinstance(c, module.FlopCounterMode))):
            for operator, formula in FORMULAS.items():
                owner.flop_registry.setdefault(operator, formula)
