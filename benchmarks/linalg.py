"""The rows for batched linear algebra."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from case import OURS, Case, Contest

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


def _contest(device: str, op: str, batch: int, n: int) -> Contest:
    torch.manual_seed(0)
    a = torch.randn(batch, n, n, device=device)
    inputs = {
        "eigh": (a + a.mT,),
        "cholesky_ex": (a @ a.mT + torch.eye(n, device=device),),
        "solve_ex": (a, torch.randn(batch, n, 1, device=device)),
    }[op]

    def run(function: Callable[..., tuple[torch.Tensor, ...]]) -> torch.Tensor:
        # Only the first result is compared, since an eigenvector's sign is arbitrary.
        return function(*inputs)[0]

    modules = {OURS: torchkeel.linalg, f"torch {op}": torch.linalg}
    rivals = {name: partial(run, getattr(module, op)) for name, module in modules.items()}
    moved = a.nbytes + (2 * inputs[1].nbytes if op == "solve_ex" else a.nbytes)
    return Contest(rivals, _FLOPS[op] * batch * n**3, moved)


def cases() -> Iterator[Case]:
    for name, device, op, batch, n in _ROWS:
        work = f"{op} fp32, {batch} of {n} by {n}" + ", one right side" * (op == "solve_ex")
        yield Case(name, device, work, partial(_contest, device, op, batch, n))
