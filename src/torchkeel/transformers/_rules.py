"""Finds what a mask's rule computes, by calling it on symbols in place of indices.

A rule is a function of (batch item, head, query, key). Its arithmetic on the symbols leaves a
record, so this takes no time for each pair, reads no tensor, and can be traced by the compiler.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

# What has been done to a place: "look" it up in a table, take "less" a table's entry for the batch
# item, or divide it into a "chunk" of some size.
Steps = tuple[tuple[str, Any], ...]


class _Symbol:
    """Whatever is done to one that no subclass follows gives a rule of which nothing is known."""

    def __init__(self, device: Any) -> None:
        self.device = device

    def unknown(self, *_: Any, **options: Any) -> "Rule":
        return Rule(self.device, is_exact=False)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return self.unknown()

    def __bool__(self) -> bool:
        raise TypeError("a symbol is neither true nor false")


for _name in "add sub mul truediv floordiv mod pow and or xor".split():  # noqa: SIM905
    setattr(_Symbol, f"__{_name}__", _Symbol.unknown)
    setattr(_Symbol, f"__r{_name}__", _Symbol.unknown)
for _name in "lt le gt ge eq ne neg abs invert getitem call".split():  # noqa: SIM905
    setattr(_Symbol, f"__{_name}__", _Symbol.unknown)


class Rule(_Symbol):
    """A query sees the keys that have its labels and lie from `low` to `high` after it.

    Distances are between places that have been through `measure`. A rule that isn't exact is only
    a guess, made of the parts that were understood.
    """

    def __init__(
        self,
        device: Any,
        low: int | None = None,
        high: int | None = None,
        measure: Steps = (),
        labels: tuple[Steps, ...] = (),
        is_exact: bool = True,
    ) -> None:
        self.device, self.low, self.high = device, low, high
        self.measure, self.labels, self.is_exact = measure, labels, is_exact

    def is_band(self) -> bool:
        return self.low is not None or self.high is not None

    def guess(self) -> "Rule":
        return Rule(self.device, self.low, self.high, self.measure, self.labels, is_exact=False)

    def to(self, *_: Any) -> "Rule":
        return self

    def __and__(self, other: object) -> "Rule":
        if not isinstance(other, Rule):
            return self.guess()
        if self.is_band() and other.is_band() and not _same(self.measure, other.measure):
            return self.guess()
        lows = [n for n in (self.low, other.low) if n is not None]
        highs = [n for n in (self.high, other.high) if n is not None]
        return Rule(
            self.device,
            max(lows) if lows else None,
            min(highs) if highs else None,
            self.measure or other.measure,
            self.labels + other.labels,
            self.is_exact and other.is_exact,
        )

    def __or__(self, other: object) -> "Rule":
        return self.guess()


class _Never(_Symbol):
    def __or__(self, other: Any) -> Any:
        return other


class _Item(_Symbol):
    """The batch item or, with a table, that table's entry for it."""

    def __init__(self, device: Any, table: Tensor | None = None) -> None:
        self.device, self.table = device, table


class _Ordered(_Symbol):
    def between(self, other: object, least: int | None, most: int | None) -> Rule:
        """The rule that `self - other` is within these."""
        raise NotImplementedError

    def __le__(self, other: object) -> Rule:
        return self.between(other, None, 0)

    def __lt__(self, other: object) -> Rule:
        return self.between(other, None, -1)

    def __ge__(self, other: object) -> Rule:
        return self.between(other, 0, None)

    def __gt__(self, other: object) -> Rule:
        return self.between(other, 1, None)


class _Place(_Ordered):
    """A query's or a key's index after some steps, plus `shift`."""

    def __init__(self, device: Any, is_key: bool, steps: Steps = (), shift: int = 0) -> None:
        self.device, self.is_key, self.steps, self.shift = device, is_key, steps, shift

    def then(self, step: str, operand: object) -> _Symbol:
        if self.shift:
            return self.unknown()
        return _Place(self.device, self.is_key, (*self.steps, (step, operand)))

    def faces(self, other: object) -> bool:
        """Whether one is the query and one the key, and they have been through the same steps."""
        is_other_side = isinstance(other, _Place) and other.is_key != self.is_key
        return is_other_side and _same(self.steps, other.steps)  # type: ignore[attr-defined]

    def new_ones(self, size: object, dtype: object = None) -> Rule:
        return Rule(self.device, is_exact=dtype == torch.bool)

    def new_zeros(self, size: object, dtype: object = None) -> _Symbol:
        return _Never(self.device)

    def __add__(self, other: object) -> _Symbol:
        if not isinstance(other, int):
            return self.unknown()
        return _Place(self.device, self.is_key, self.steps, self.shift + other)

    def __sub__(self, other: Any) -> _Symbol:
        if isinstance(other, _Item) and other.table is not None:
            return self.then("less", other.table)
        if self.faces(other):
            return _Distance(self.device, self.is_key, self.steps, self.shift - other.shift)
        return self + -other if isinstance(other, int) else self.unknown()

    def __floordiv__(self, other: object) -> _Symbol:
        return self.then("chunk", other) if isinstance(other, int) else self.unknown()

    def __eq__(self, other: Any) -> Any:
        if not self.faces(other) or self.shift != other.shift:
            return self.unknown()
        return Rule(self.device, labels=(self.steps,))

    def between(self, other: object, least: int | None, most: int | None) -> Rule:
        if isinstance(other, int) and least is not None and not self.steps:
            return Rule(self.device, is_exact=self.shift - other >= least)  # no index is below 0
        distance = self - other
        if not isinstance(distance, _Distance):
            return self.unknown()
        return distance.between(0, least, most)


class _Distance(_Ordered):
    """The key less the query if `is_ahead`, or else the reverse; plus `shift`."""

    def __init__(self, device: Any, is_ahead: bool, steps: Steps, shift: int) -> None:
        self.device, self.is_ahead, self.steps, self.shift = device, is_ahead, steps, shift

    def __abs__(self) -> "_Size":
        return _Size(self)

    def abs(self) -> "_Size":
        return _Size(self)

    def between(self, other: object, least: int | None, most: int | None) -> Rule:
        if not isinstance(other, int):
            return self.unknown()
        sign = 1 if self.is_ahead else -1
        ends = [None if n is None else sign * (n + other - self.shift) for n in (least, most)]
        low, high = ends[::sign]
        return Rule(self.device, low, high, self.steps)


class _Size(_Ordered):
    """A distance without its sign."""

    def __init__(self, distance: _Distance) -> None:
        self.device, self.distance = distance.device, distance

    def between(self, other: object, least: int | None, most: int | None) -> Rule:
        if not isinstance(other, int) or most is None:
            return self.unknown()
        return self.distance.between(0, -other - most, other + most)


class _Watching(TorchFunctionMode):
    """Takes the calls of torch that are given a symbol."""

    def __torch_function__(
        self, function: Any, types: object, arguments: Any = (), options: Any = None
    ) -> Any:
        if not _has_symbol(arguments):
            return function(*arguments, **(options or {}))
        if function is Tensor.__getitem__:
            return _looked_up(*arguments)
        return Rule("cpu", is_exact=False)


def _has_symbol(value: object) -> bool:
    if isinstance(value, (list, tuple)):
        return any(_has_symbol(each) for each in value)
    return isinstance(value, _Symbol)


def _looked_up(table: Tensor, index: Any) -> _Symbol:
    indices = index if isinstance(index, tuple) else (index,)
    items = [isinstance(each, _Item) and each.table is None for each in indices]
    # Only wide whole numbers are sure to count as the symbols do.
    if table.dim() == len(indices) and table.dtype in (torch.int32, torch.int64):
        if items == [True]:
            return _Item(table.device, table)
        if isinstance(indices[-1], _Place) and items[:-1] in ([], [True]):
            return indices[-1].then("look", table)
    return Rule(table.device, is_exact=False)


def _same(first: Steps, second: Steps) -> bool:
    return len(first) == len(second) and all(
        step == other and (a == b if step == "chunk" else a is b)
        for (step, a), (other, b) in zip(first, second, strict=True)
    )


def read(function: Callable[..., Any], device: Any) -> Rule:
    symbols = _Item(device), _Symbol(device), _Place(device, False), _Place(device, True)
    try:
        with _Watching():
            rule = function(*symbols)
    except Exception:  # It needs real indices. If it fails on those too, that is raised then.
        rule = None
    return rule if isinstance(rule, Rule) else Rule(device, is_exact=False)


def apply(steps: Steps, places: Tensor) -> Tensor:
    """What the steps make of `places`, which is `[batch, length]`."""
    for step, operand in steps:
        if step == "chunk":
            places = places // operand
        elif step == "less":
            places = places - operand[: places.shape[0], None]
        elif operand.dim() == 1:
            places = operand[places]
        else:
            places = operand[torch.arange(places.shape[0], device=places.device)[:, None], places]
    return places
