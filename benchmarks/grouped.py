"""The rows for grouped GEMM, each forward and backward."""

import itertools
from collections.abc import Callable, Iterator
from functools import partial

import torch
from case import OURS, Case, Contest, dtype_name
from timing import Work
from torch import Tensor, bfloat16, float32, float64

import torchkeel

# id, device, dtype, groups, rows, then (k, n) for grouped_mm or (batch, m, k) for grouped_bmm
_ROWS = [
    ("G1", "cuda", bfloat16, 8, 16384, (4096, 14336)),
    ("G2", "cuda", bfloat16, 128, 32768, (2048, 768)),
    ("G3", "cuda", bfloat16, 128, 512, (2048, 768)),
    ("G4", "cuda", float32, 64, 16384, (256, 256)),
    ("B1", "cuda", float32, 89, 20000, (128, 16, 28)),
    ("B2", "cuda", float32, 8, 2000, (128, 768, 16)),
    ("B3", "cuda", float64, 8, 2000, (128, 768, 16)),
    ("G5", "cpu", bfloat16, 32, 2048, (1024, 512)),
    ("G6", "cpu", float32, 32, 2048, (1024, 512)),
    ("G7", "cpu", float32, 256, 4096, (64, 64)),
    ("B4", "cpu", float32, 89, 2000, (128, 16, 28)),
]


def _skewed(groups: int, rows: int) -> list[int]:
    """Group sizes, where each row picks group i with weight 1 / i."""
    picks = torch.multinomial(1 / torch.arange(1.0, groups + 1), rows, replacement=True)
    return torch.bincount(picks, minlength=groups).tolist()


def _by_group(tensor: Tensor, sizes: list[int]) -> tuple[Tensor, ...]:
    return tensor.movedim(0, -2).split(sizes, -2)


def _loop(product: Callable[..., Tensor], x: Tensor, w: Tensor, sizes: list[int]) -> Work:
    """One library call a group, straight into the output, on input views made beforehand."""
    operands = list(zip(_by_group(x, sizes), w, strict=True))

    def run() -> Tensor:
        out = x.new_empty(*x.shape[:-1], w.shape[-1])
        for pair, size, part in zip(operands, sizes, _by_group(out, sizes), strict=True):
            if size:
                product(*pair, out=part)
        return out

    return run


def _loop_backward(
    product: Callable[..., Tensor], x: Tensor, w: Tensor, grad: Tensor, sizes: list[int]
) -> Work:
    grad_x = _loop(product, grad, w.mT, sizes)
    lefts, rights = [rows.mT for rows in _by_group(grad, sizes)], _by_group(x, sizes)

    def run() -> tuple[object, Tensor]:
        grad_w = w.new_empty(w.mT.shape)
        for out, left, right in zip(grad_w, lefts, rights, strict=True):
            product(left, right, out=out)
        return grad_x(), grad_w.mT

    return run


def _contest(
    device: str, dtype: torch.dtype, groups: int, rows: int, shape: tuple[int, ...], backward: bool
) -> Contest:
    torch.manual_seed(0)
    sizes = _skewed(groups, rows)
    offs = torch.tensor([*itertools.accumulate(sizes)], dtype=torch.int32, device=device)
    *batch, n, k = shape if len(shape) == 3 else shape[::-1]
    x = torch.randn(rows, *batch, k, dtype=dtype, device=device)
    w = torch.randn(groups, *batch, n, k, dtype=dtype, device=device).mT

    ops: dict[str, Callable[[Tensor, Tensor], Tensor]]
    if batch:
        ops = {OURS: lambda x, w: torchkeel.grouped_bmm(x, w.mT, offs=offs)}
    else:
        ops = {
            OURS: partial(torchkeel.grouped_mm, offs=offs),
            "torch grouped_mm": partial(torch.nn.functional.grouped_mm, offs=offs),
        }
    product = torch.bmm if batch else torch.mm
    loop = f"loop of {product.__name__}"
    grad = torch.randn(rows, *batch, n, dtype=dtype, device=device)

    rivals: dict[str, Work]
    if backward:
        leaves = x.detach().requires_grad_(), w.detach().requires_grad_()
        rivals = {
            name: partial(torch.autograd.grad, op(*leaves), leaves, grad, retain_graph=True)
            for name, op in ops.items()
        }
        rivals[loop] = _loop_backward(product, x, w, grad, sizes)
    else:
        rivals = {name: partial(op, x, w) for name, op in ops.items()}
        rivals[loop] = _loop(product, x, w, sizes)

    used = w[0].numel() * sum(map(bool, sizes))
    elements = x.numel() + grad.numel() + used + backward * (x.numel() + w.numel())
    return Contest(rivals, 2 * x.numel() * n * (1 + backward), elements * x.element_size())


def cases() -> Iterator[Case]:
    for (name, device, dtype, groups, rows, shape), backward in itertools.product(_ROWS, (0, 1)):
        op, letters = ("mm", ("k", "n")) if len(shape) == 2 else ("bmm", ("batch", "m", "k"))
        sizes = ", ".join(f"{letter} {size}" for letter, size in zip(letters, shape, strict=True))
        work = f"grouped_{op} {dtype_name(dtype)}, {groups} groups, {rows} rows, {sizes}"
        yield Case(
            id=name + "-grad" * backward,
            device=device,
            work=f"both gradients of {name}" if backward else work,
            prepare=partial(_contest, device, dtype, groups, rows, shape, bool(backward)),
        )
