"""One row of the benchmark."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from timing import Work

OURS = "torchkeel"


@dataclass(frozen=True)
class Contest:
    """The same work done by torchkeel and by each peer, and what that work amounts to."""

    rivals: dict[str, Work]
    flops: float
    bytes: float


@dataclass(frozen=True)
class Case:
    id: str
    device: str
    work: str
    # Makes the inputs, which are freed again once the row is done.
    prepare: Callable[[], Contest]


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).replace("torch.bfloat", "bf").replace("torch.float", "fp")
