"""Whether something loads beside one torch, and why not."""

from collections.abc import Iterable
from dataclasses import dataclass
from enum import Enum


class Outcome(Enum):
    """From best to worst."""

    LOADS = 0
    UNKNOWN = 1
    # It is for a build of torch for a GPU that PyPI's is not for.
    OTHER_BUILD = 2
    FAILS = 3


@dataclass(frozen=True)
class Verdict:
    outcome: Outcome
    reason: str | None = None
    # All that is unknown is whether the host has a GPU driver.
    awaits_driver: bool = False
    # What its author should do, where that is not to declare another range.
    remedy: str | None = None
    # The other package, as NAME==VERSION, whose import is the cause.
    dependency: str | None = None

    @property
    def loads(self) -> bool | None:
        return None if self.outcome is Outcome.UNKNOWN else self.outcome is Outcome.LOADS


LOADS = Verdict(Outcome.LOADS)


def _rank(verdict: Verdict) -> tuple[int, bool]:
    return verdict.outcome.value, not verdict.awaits_driver


def worst(verdicts: Iterable[Verdict]) -> Verdict:
    return max(verdicts, key=_rank, default=LOADS)


def best(verdicts: Iterable[Verdict]) -> Verdict:
    return min(verdicts, key=_rank, default=LOADS)


def fails(reason: str) -> Verdict:
    return Verdict(Outcome.FAILS, reason)


def unknown(reason: str) -> Verdict:
    return Verdict(Outcome.UNKNOWN, reason)
