"""A transformers layer of experts, as two grouped products over its tokens sorted by expert."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._core.native import UnsupportedError
from ..grouped import grouped_mm
from ..mixtures import combine, group_by, spread

# The layer's own `_apply_gate` deals with `is_concatenated`.
_KNOWN = ("has_gate", "has_bias", "has_post_expert_norm", "is_transposed", "is_concatenated")
# The other options that the installed transformers can give a layer, and their defaults.
_UNKNOWN: dict[str, object] = {}


def learn_options(decorator: Callable[..., Any]) -> None:
    """Reads them from the decorator that gives a layer its options."""
    for name, parameter in inspect.signature(decorator).parameters.items():
        if name not in (*_KNOWN, "experts_class", "experts_interface"):
            _UNKNOWN[name] = parameter.default


def _check_options(module: Any) -> None:
    unknown = [name for name, usual in _UNKNOWN.items() if getattr(module, name, usual) != usual]
    if not torch.compiler.is_compiling():  # whose older releases can't list a module's attributes
        flags = [name for name, value in vars(module).items() if value is True]
        unknown += [
            name for name in flags if name.startswith(("has_", "is_")) and name not in _KNOWN
        ]
    if unknown:
        raise UnsupportedError(
            f"torchkeel's experts can't honour the option {unknown[0]} of {type(module).__name__}. "
            'Use experts_implementation="eager" for it.'
        )


def experts(
    module: Any,
    hidden_states: Tensor,
    top_k_index: Tensor,
    top_k_weights: Tensor,
    *,
    product: Callable[..., Tensor] = grouped_mm,
) -> Tensor:
    """Takes `[tokens, width]`, and each token's experts and their weights as `[tokens, choices]`.

    An index past the last expert marks one that another process holds, and adds nothing.
    """
    _check_options(module)
    count = module.num_experts
    order, offs = group_by(top_k_index, count)
    expert = top_k_index.flatten()[order]

    def project(rows: Tensor, name: str) -> Tensor:
        weights = getattr(module, name)
        rows = product(rows, weights if module.is_transposed else weights.mT, offs=offs)
        if not module.has_bias:
            return rows
        biases = torch.nn.functional.pad(getattr(module, f"{name}_bias"), (0, 0, 0, 1))
        return rows + biases[expert.clamp(max=count)].to(rows.dtype)

    rows = spread(hidden_states, order, top_k_index)
    if getattr(module, "has_gate", True):
        rows = module._apply_gate(project(rows, "gate_up_proj"))
    else:
        rows = module.act_fn(project(rows, "up_proj"))
    rows = project(rows, "down_proj")
    if getattr(module, "has_post_expert_norm", False):
        rows = module._apply_post_expert_norm(rows, expert.clamp(max=count - 1))
        rows = rows.masked_fill(expert[:, None] >= count, 0)
    return combine(rows, order, top_k_weights).to(hidden_states.dtype)
