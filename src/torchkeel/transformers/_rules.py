"""Reads the rule that transformers has composed for a mask, without trying it on every pair."""

import importlib
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ._mask import NO_WINDOW, Dense, Mask, NeedsEveryPairError


class _Rule(NamedTuple):
    name: str
    values: dict[str, Any]
    positions: Tensor | None  # what the rule takes in place of the tokens' places in their row


def _rules(function: Any, queries: slice, positions: Tensor | None = None) -> Iterator[_Rule]:
    """The rules of which a query and a key must meet every one."""
    name = getattr(function, "__qualname__", repr(function)).partition(".<locals>")[0]
    if getattr(function, "__module__", None) != "transformers.masking_utils":
        yield _Rule(f"custom {name}", {}, positions)
        return
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    values = {variable: cell.cell_contents for variable, cell in cells}
    if name == "and_masks":
        for part in values["mask_functions"]:
            yield from _rules(part, queries, positions)
    elif name == "or_masks":
        choices = [[*_rules(part, queries, positions)] for part in values["mask_functions"]]
        choices = [rules for rules in choices if not any(_never(rule, queries) for rule in rules)]
        yield from choices[0] if len(choices) == 1 else [_Rule(name, values, positions)]
    elif name == "remap_positions_for_packed_sequence" and positions is None:
        yield from _rules(values["mask_function"], queries, values["position_ids"])
    else:
        yield _Rule(name, values, positions)


def _never(rule: _Rule, queries: slice) -> bool:
    """Whether it lets blocks, such as images, see themselves, and no query is in one."""
    if rule.name != "blockwise_overlay" or rule.positions is not None:
        return False
    return bool((rule.values["block_sequence_ids"][:, queries] < 0).all())


def _window(rules: list[_Rule]) -> tuple[int, int]:
    """How far a query sees to either side under all of the rules."""
    lefts, rights = [], []
    for name, values, _ in rules:
        if name == "causal_mask_function":
            rights.append(0)
        elif name == "sliding_window_overlay":
            lefts.append(values["sliding_window"] - 1)
        elif name == "sliding_window_bidirectional_overlay":
            lefts.append(values["sliding_window"])
            rights.append(values["sliding_window"])
        elif name not in _NOT_WINDOWS:
            raise NeedsEveryPairError(f"the mask rule {name}")
    return min(lefts, default=-1), min(rights, default=-1)


_NOT_WINDOWS = ("bidirectional_mask_function", "packed_sequence_mask_function", "chunked_overlay")


def _changes(numbers: Tensor, batch: int) -> Tensor | None:
    changes = numbers.diff(prepend=numbers[:, :1]) != 0
    return changes.expand(batch, -1) if changes.any() else None


def make_mask(**given: Any) -> Mask | Tensor:
    """Windows and sequences where they say it all, and otherwise eager attention's own mask."""
    if isinstance(given.get("attention_mask"), Mask):  # generation makes it ahead of time
        mask: Mask = given["attention_mask"]
        return mask
    eager = importlib.import_module("transformers.masking_utils").eager_mask
    # A cache counts its tokens in a tensor, which moves on.
    kept = {
        name: v.clone() if name.endswith("offset") and isinstance(v, Tensor) else v
        for name, v in given.items()
    }
    dense = Dense(lambda: eager(**{**kept, "allow_is_bidirectional_skip": False}))
    try:
        return replace(_read(**given), dense=dense)
    except NeedsEveryPairError:
        return dense.tensor


def _read(
    batch_size: int,
    kv_length: int,
    mask_function: Callable[..., Any],
    q_length: int = 0,
    q_offset: int | Tensor = 0,
    kv_offset: int | Tensor = 0,
    attention_mask: Tensor | None = None,
    cache_position: Tensor | None = None,
    **_: object,
) -> Mask:
    if cache_position is not None:  # how earlier releases of transformers say where queries are
        q_length, q_offset = len(cache_position), cache_position[0]
    first, first_query = int(kv_offset), int(q_offset)
    rules = [*_rules(mask_function, slice(first_query, first_query + q_length))]
    if any(rule.values.get("sliding_window", 1) < 1 for rule in rules):
        return Mask(0, 0, 0, 0, (0, 0))  # fits no layer; some models make it and never use it
    window = _window(rules)
    packed = [rule for rule in rules if rule.name == "packed_sequence_mask_function"]
    chunked = [rule for rule in rules if rule.name == "chunked_overlay"]
    if len(packed) > 1 or len(chunked) > 1:
        raise NeedsEveryPairError(
            "two mask rules that both pack sequences, or both cut them into chunks"
        )
    # Only within a packed sequence are positions as far apart as places.
    if not packed and any(rule.positions is not None for rule in rules):
        raise NeedsEveryPairError("a mask rule over position_ids")

    # A window aligns at the bottom right, so the last key must be the last query's own.
    is_aligned = window != NO_WINDOW or packed or chunked
    keys = first_query + q_length - first if is_aligned else kv_length
    sees_ahead = window[1] != 0
    if (is_aligned and not q_length <= keys <= kv_length) or (sees_ahead and keys != kv_length):
        raise NeedsEveryPairError("a mask whose queries are not the last of its keys")

    mask = Mask(batch_size, q_length, keys, kv_length, window, is_unmasked=attention_mask is None)
    for _name, values, _positions in packed:
        numbers = values["packed_sequence_mask"][:, first : first + keys]
        mask.sequences = _changes(numbers, batch_size)
    for _name, values, positions in chunked:
        padding, mask.chunk_size = values["left_padding"][:, None], values["chunk_size"]
        if positions is None:
            positions = torch.arange(first, first + keys, device=padding.device)
        mask.chunks = _changes((positions - padding) // mask.chunk_size, batch_size)
    if attention_mask is not None:
        if attention_mask.dim() != 2:
            raise NeedsEveryPairError(f"an attention_mask of shape {list(attention_mask.shape)}")
        real = attention_mask.bool()
        if first or real.shape[1] != keys:
            real = real[:, first : first + keys]
            real = torch.nn.functional.pad(real, (0, keys - real.shape[1]))
        mask.real = None if real.all() else real
    return mask
