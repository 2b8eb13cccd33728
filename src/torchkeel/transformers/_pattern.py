"""Which keys each query sees, as a window, padding and labels instead of a square of flags."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from . import _rules

Window = tuple[int | None, int | None]
NO_WINDOW: Window = (None, None)


@dataclass(eq=False)
class Pattern:
    """A query sees a key if all of these let it. Their tensors are `[batch, keys]`."""

    batch: int
    queries: int
    keys: int
    device: Any
    # Counted from the query's own key, which for the last query is the last in use.
    window: Window = NO_WINDOW
    # How many keys are in use, in a static cache. It has no dimensions.
    used: Tensor | None = None
    # False for padding.
    real: Tensor | None = None
    # Query and key must agree in each. With each goes the size of the chunks that it numbers, or 0.
    labels: tuple[tuple[Tensor, int], ...] = ()
    # One more label, for sequences of which the layer was told beside its mask.
    told: Tensor | None = None
    # How many offsets told of them.
    offsets: int = 0
    # The positions in which the window is measured, if those are not the places.
    measure: Tensor | None = None
    # Gives the flags of every pair. If the above is only a guess, this is what counts.
    rule: Callable[[], Tensor] | None = None
    is_guess: bool = False

    def has_labels(self) -> bool:
        return len(self.labels) > 0 or self.told is not None

    def all_labels(self) -> list[Tensor]:
        return [label for label, _ in self.labels] + ([] if self.told is None else [self.told])

    def is_window(self) -> bool:
        """Whether the window says it all."""
        others = self.used, self.real, self.measure
        return not self.is_guess and not self.has_labels() and all(t is None for t in others)

    def options(self) -> dict[str, Any]:
        """The arguments of `attention` that say the same. Only labels and guesses need a square."""
        if self.is_guess or self.measure is not None:
            assert self.rule is not None
            return {"mask": both(self.rule(), _agree(self.told))}
        used = None if self.used is None else self.used.expand(self.batch).contiguous()
        return {"window": self.window, "mask": self._flags(), "seqused_k": used}

    def guessed(self) -> Tensor:
        """The flags of every pair, with no help from the rule."""
        keys = torch.arange(self.keys, device=self.device)
        queries = torch.arange(-self.queries, 0, device=self.device)[:, None]
        ahead = keys - (queries + (self.keys if self.used is None else self.used))
        left, right = (self.keys + self.queries if n is None else n for n in self.window)
        band, flags = (ahead >= -left) & (ahead <= right), self._flags()
        return band if flags is None else band & flags

    def _flags(self) -> Tensor | None:
        flags = None if self.real is None else self.real[:, None, None]
        for label in self.all_labels():
            flags = both(flags, _agree(label))
        return flags

    def split(self, starts: Tensor, offsets: int = 0) -> "Pattern":
        """With a sequence from each of `starts` on, whose chunks count from its first token."""

        def chunks(size: int) -> Tensor:
            real = torch.ones_like(starts) if self.real is None else self.real
            seen = real.cumsum(1)
            earlier = ((seen - real.long()) * starts).cummax(1).values
            places = torch.arange(self.keys, device=self.device)
            first = (places * (real & (seen == earlier + 1))).cummax(1).values
            return (places - first) // size

        labels = tuple((chunks(size) if size else label, size) for label, size in self.labels)
        return replace(self, labels=labels, told=starts.cumsum(1), offsets=offsets)


def both(first: Tensor | None, second: Tensor | None) -> Tensor | None:
    if first is None or second is None:
        return second if first is None else first
    return first & second


def _agree(label: Tensor | None) -> Tensor | None:
    return None if label is None else label[:, None, :, None] == label[:, None, None, :]


def of_rule(flags: Callable[[], Tensor], given: dict[str, Any]) -> Pattern:
    """`given` is what transformers hands to a mask function, and `flags` its own answer."""
    batch, queries, keys = given["batch_size"], given["q_length"], given["kv_length"]
    device, skipped = given.get("device", "cpu"), given.get("kv_offset", 0)
    # A model's own rule may use operators that the compiler can't trace on symbols.
    if given.get("use_vmap", False) and torch.compiler.is_compiling():
        rule = _rules.Rule(device, is_exact=False)
    else:
        rule = _rules.read(given["mask_function"], device)
    padding = given.get("attention_mask")
    is_exact, real = rule.is_exact, None
    if padding is not None and (padding.dim() != 2 or isinstance(skipped, Tensor)):
        is_exact = False
    elif padding is not None:
        real = _real(padding, batch, skipped, keys)

    # For one query, any rule comes to a flag for each key.
    if queries == 1:
        if is_exact and not (rule.labels or rule.measure or isinstance(skipped, Tensor)):
            band = _band(rule, given.get("q_offset", 0), skipped, keys)
            real = real if band is None else both(real, band.expand(batch, keys))
        else:
            real = flags()[:, 0, 0]
        return Pattern(batch, 1, keys, device, real=real)

    used = given.get("q_offset", 0) - skipped + queries
    is_full = not isinstance(used, Tensor) and used == keys
    left, right = None if rule.low is None else -rule.low, rule.high
    if left is not None and left >= keys - 1 and not rule.measure and (is_full or right == 0):
        left = None
    pattern = Pattern(batch, queries, keys, device, (left, right), real=real, rule=flags)
    pattern.is_guess = not is_exact
    is_causal = right == 0 and (isinstance(used, Tensor) or 0 <= used <= keys)
    if any(n is not None and n < 0 for n in (left, right)) or not (is_full or is_causal):
        pattern.is_guess = pattern.is_guess or rule.is_band()
        pattern.window = NO_WINDOW
    elif isinstance(used, Tensor):
        pattern.used = used.reshape(())
    elif not is_full:
        pattern.used = torch.full((), used, device=device)

    if rule.labels or rule.measure:
        if is_full and queries == keys and queries > 1:
            places = (torch.arange(keys, device=device) + skipped).expand(batch, -1)
            pattern.labels = tuple((_rules.apply(s, places), _chunk(s)) for s in rule.labels)
            pattern.measure = _rules.apply(rule.measure, places) if rule.measure else None
        else:
            pattern.is_guess = True
    return pattern


def _real(padding: Tensor, batch: int, skipped: int, keys: int) -> Tensor:
    """The flags of the keys. A static cache has more of them than there are tokens."""
    real = padding.bool()
    if skipped or real.shape[0] > batch or real.shape[1] > keys:
        real = real[:batch, skipped : skipped + keys]
    missing = keys - real.shape[1]
    return torch.nn.functional.pad(real, (0, missing)) if missing else real


def _band(rule: _rules.Rule, place: Tensor | int, skipped: int, keys: int) -> Tensor | None:
    """Which keys lie within the rule's distances of a query at `place`, unless all do."""

    def places(less: int) -> Tensor:
        return torch.arange(skipped - less, skipped - less + keys, device=rule.device)

    band, is_unknown = None, isinstance(place, Tensor)
    if rule.high is not None and (is_unknown or place + rule.high < skipped + keys - 1):
        band = places(rule.high) <= place
    if rule.low is not None and (is_unknown or place + rule.low > skipped):
        band = both(band, places(rule.low) >= place)
    return band


def _chunk(steps: _rules.Steps) -> int:
    return steps[-1][1] if steps and steps[-1][0] == "chunk" else 0
