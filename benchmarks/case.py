"""One row of the benchmark."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from accuracy import Reference
from timing import Clock, Work, device_clock

# A sweep takes a row's length or number of groups times each of these. Most give no power of two.
SWEEP = (0.1, 0.25, 0.55, 1, 2.1, 4, 10)


@dataclass(frozen=True)
class Amount:
    """The least arithmetic and memory traffic that some work needs."""

    dtype: torch.dtype
    flops: float
    bytes: float


@dataclass(frozen=True)
class Contest:
    """The same work done by torchkeel and by each peer."""

    rivals: dict[str, Work]
    dtype: torch.dtype
    reference: Reference
    amount: Amount | None = None
    clock: Clock = device_clock
    rounds: int = 3
    # Runs a rival for the result that must agree with the reference's.
    answer: Callable[[Work], object] = lambda work: work()


@dataclass(frozen=True)
class Point:
    """A case's place in a sweep."""

    sweep: str
    axis: str
    value: int


@dataclass(frozen=True)
class Case:
    id: str
    work: str
    # Makes the inputs, which are freed again once the row is done.
    prepare: Callable[[], Contest]
    point: Point | None = None


@dataclass(frozen=True)
class Reading:
    """A figure that has no peer."""

    id: str
    work: str
    unit: str
    take: Callable[[], float]


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).replace("torch.bfloat", "bf").replace("torch.float", "fp")
