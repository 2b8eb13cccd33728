"""The rows for batched linear algebra."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cache, partial
from typing import Any

import torch
from case import Amount, Case, Contest
from results import OURS
from timing import Work
from torch import Tensor

import torchkeel

# id, device, op, batch, order
_ROWS = [
    ("L1", "cuda", "eigh", 16384, 3),
    ("L2", "cuda", "eigh", 4096, 32),
    ("L3", "cuda", "eigh", 256, 64),
    ("L4", "cuda", "eigh", 16, 512),
    ("L5", "cuda", "solve_ex", 4096, 32),
    ("L5-cholesky", "cuda", "cholesky_ex", 4096, 32),
    ("L6", "cpu", "eigh", 16384, 3),
    ("L7", "cpu", "eigh", 1024, 32),
    ("L7-solve", "cpu", "solve_ex", 1024, 32),
    ("L7-cholesky", "cpu", "cholesky_ex", 1024, 32),
]

# The usual counts, as multiples of the order cubed.
_FLOPS = {"eigh": 9, "solve_ex": 2 / 3, "cholesky_ex": 1 / 3}


def inputs(op: str, device: str, batch: int, n: int) -> tuple[Tensor, ...]:
    a = torch.randn(batch, n, n, device=device)
    if op.startswith("solve"):
        return a, torch.randn(batch, n, 1, device=device)
    return (a + a.mT,) if op.startswith("eig") else (a @ a.mT + torch.eye(n, device=device),)


def _answer(op: str, a: Tensor, work: Work) -> object:
    """What is compared. An eigenvector's sign is arbitrary, and a solution's error is decided by
    the worst-conditioned item alone, so those two are multiplied back.
    """
    result = work()
    first = result if isinstance(result, Tensor) else result[0]
    if op == "eigh":
        vectors = result[1].double()
        return first, vectors * first.double()[:, None] @ vectors.mT
    return a.double() @ first.double() if op.startswith("solve") else first


@cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(torch.get_num_threads())


def _in_threads(op: Callable[..., Any], *given: Tensor) -> list[Tensor]:
    """torch takes a batch's matrices one after another, so each thread gets a part."""
    parts = _pool().map(op, *(tensor.cpu().chunk(torch.get_num_threads()) for tensor in given))
    return [torch.cat(results).to(given[0].device) for results in zip(*parts, strict=True)]


def _widened(op: Callable[..., Any], a: Tensor) -> list[Tensor]:
    return [result.to(a.dtype) for result in op(a.double())]


def plain_contest(op: str, given: tuple[Tensor, ...]) -> Contest:
    """Against torch's function of the same name."""
    ours, theirs = getattr(torchkeel.linalg, op), getattr(torch.linalg, op)
    compared = partial(_answer, op, given[0])

    def reference(dtype: torch.dtype) -> object:
        return compared(partial(theirs, *(tensor.to(dtype) for tensor in given)))

    rivals: dict[str, Work] = {OURS: partial(ours, *given), f"torch {op}": partial(theirs, *given)}
    return Contest(rivals, given[0].dtype, reference, answer=compared)


def _contest(device: str, op: str, batch: int, n: int) -> Contest:
    given, theirs = inputs(op, device, batch, n), getattr(torch.linalg, op)
    contest = plain_contest(op, given)
    if device == "cpu":
        contest.rivals[f"torch {op}, in threads"] = partial(_in_threads, theirs, *given)
    elif op == "eigh":  # torch's method on a GPU depends on the type, and can lose to the host
        contest.rivals["torch eigh, in fp64"] = partial(_widened, theirs, *given)
        contest.rivals["torch eigh, on the host"] = partial(_in_threads, theirs, *given)
    moved = sum(tensor.nbytes for tensor in (*given, given[-1]))
    return replace(contest, amount=Amount(torch.float32, _FLOPS[op] * batch * n**3, moved))


def cases(device: str, tiny: bool) -> Iterator[Case]:
    for name, its_device, op, batch, n in _ROWS:
        if its_device == device:
            batch = 2 if tiny else batch
            work = f"{op} fp32, {batch} of {n} by {n}" + ", one right side" * (op == "solve_ex")
            yield Case(name, work, partial(_contest, device, op, batch, n))
