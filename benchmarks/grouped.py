"""The rows for grouped GEMM, each forward and backward."""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import torch
from case import SWEEP, Amount, Case, Contest, Point, dtype_name
from results import OURS
from timing import Work
from torch import Tensor, bfloat16, float32, float64

import torchkeel


@dataclass(frozen=True)
class _Row:
    id: str
    device: str
    dtype: torch.dtype
    groups: int
    rows: int
    shape: tuple[int, ...]  # (k, n) for grouped_mm, or (batch, m, k) for grouped_bmm

    def describe(self, groups: object) -> str:
        batched = len(self.shape) == 3
        letters = ("batch", "m", "k") if batched else ("k", "n")
        sizes = [f"{letter} {size}" for letter, size in zip(letters, self.shape, strict=True)]
        op = f"grouped_{'b' * batched}mm {dtype_name(self.dtype)}"
        return ", ".join([op, f"{groups} groups", f"{self.rows} rows", *sizes])


_ROWS = [
    _Row("G1", "cuda", bfloat16, 8, 16384, (4096, 14336)),
    _Row("G2", "cuda", bfloat16, 128, 32768, (2048, 768)),
    _Row("G3", "cuda", bfloat16, 128, 512, (2048, 768)),
    _Row("G4", "cuda", float32, 64, 16384, (256, 256)),
    _Row("B1", "cuda", float32, 89, 20000, (128, 16, 28)),
    _Row("B2", "cuda", float32, 8, 2000, (128, 768, 16)),
    _Row("B3", "cuda", float64, 8, 2000, (128, 768, 16)),
    _Row("G5", "cpu", bfloat16, 32, 2048, (1024, 512)),
    _Row("G6", "cpu", float32, 32, 2048, (1024, 512)),
    _Row("G7", "cpu", float32, 256, 4096, (64, 64)),
    _Row("G8", "cpu", bfloat16, 32, 64, (2048, 768)),
    _Row("B4", "cpu", float32, 89, 2000, (128, 16, 28)),
]
_SWEPT = ("G2", "G3", "G4", "B1", "G5", "G7", "B4")
# Up to so many elements, copying a group's weights can cost less than a call for each group.
_SMALL_WEIGHTS = 1 << 17

_Product = Callable[[Tensor, Tensor], Tensor]


def skewed(groups: int, rows: int) -> list[int]:
    """Group sizes, where each row picks group i with weight 1 / i."""
    picks = torch.multinomial(1 / torch.arange(1.0, groups + 1), rows, replacement=True)
    return torch.bincount(picks, minlength=groups).tolist()


def _by_group(tensor: Tensor, sizes: list[int]) -> tuple[Tensor, ...]:
    return tensor.movedim(0, -2).split(sizes, -2)


def loop_rows(product: Callable[..., Tensor], x: Tensor, w: Tensor, sizes: list[int]) -> Work:
    """One library call a group, straight into the output, on input views made beforehand."""
    operands = list(zip(_by_group(x, sizes), w, strict=True))

    def run() -> Tensor:
        out = x.new_empty(*x.shape[:-1], w.shape[-1])
        for pair, size, part in zip(operands, sizes, _by_group(out, sizes), strict=True):
            if size:
                product(*pair, out=part)
        return out

    return run


def loop_outer(product: Callable[..., Tensor], a: Tensor, b: Tensor, sizes: list[int]) -> Work:
    """The same for a weight's gradient."""
    lefts, rights = [rows.mT for rows in _by_group(a, sizes)], _by_group(b, sizes)
    shape = len(sizes), *a.shape[1:], b.shape[-1]

    def run() -> Tensor:
        out = a.new_empty(shape)
        for part, left, right in zip(out, lefts, rights, strict=True):
            product(left, right, out=part)
        return out

    return run


def _loop(
    product: Callable[..., Tensor], x: Tensor, w: Tensor, grad: Tensor | None, sizes: list[int]
) -> Work:
    """The output or, given its gradient, both gradients."""
    if grad is None:
        return loop_rows(product, x, w, sizes)
    grad_x, grad_w = loop_rows(product, grad, w.mT, sizes), loop_outer(product, grad, x, sizes)
    return lambda: (grad_x(), grad_w().mT)


def _widened_into(a: Tensor, b: Tensor, out: Tensor) -> Tensor:
    """One group at a time, so that the wide copies stay in the cache."""
    return out.copy_(a.float() @ b.float())


def _widened(op: _Product, x: Tensor, w: Tensor) -> Tensor:
    return op(x.float(), w.float()).to(x.dtype)


def _padded(sizes: list[int], device: str) -> _Product:
    """One bmm over tiles of the mean group's size, whose indices are made beforehand."""
    height = math.ceil(sum(sizes) / len(sizes))
    owners, places = [], []
    for group, size in enumerate(sizes):
        places += range(len(owners) * height, len(owners) * height + size)
        owners += [group] * math.ceil(size / height)
    owner, place = torch.tensor(owners, device=device), torch.tensor(places, device=device)
    source = place.new_zeros(len(owners) * height)
    source[place] = torch.arange(len(places), device=device)

    def run(x: Tensor, w: Tensor) -> Tensor:
        tiles = x.index_select(0, source).unflatten(0, (-1, height)).movedim(1, -2)
        out = tiles @ w.mT.index_select(0, owner).mT
        return out.movedim(-2, 1).flatten(0, 1).index_select(0, place)

    return run


def _contest(row: _Row, backward: bool) -> Contest:
    device, dtype, groups, rows, shape = row.device, row.dtype, row.groups, row.rows, row.shape
    sizes = skewed(groups, rows)
    offs = torch.tensor([*itertools.accumulate(sizes)], dtype=torch.int32, device=device)
    *batch, n, k = shape if len(shape) == 3 else shape[::-1]
    x = torch.randn(rows, *batch, k, dtype=dtype, device=device)
    w = torch.randn(groups, *batch, n, k, dtype=dtype, device=device).mT

    ops: dict[str, _Product]
    if batch:
        ops = {OURS: lambda x, w: torchkeel.grouped_bmm(x, w.mT, offs=offs)}
    else:
        ops = {
            OURS: partial(torchkeel.grouped_mm, offs=offs),
            "torch grouped_mm": partial(torch.nn.functional.grouped_mm, offs=offs),
        }
    product = torch.bmm if batch else torch.mm
    loops: dict[str, Callable[..., Tensor]] = {f"loop of {product.__name__}": product}
    if w[0].numel() <= _SMALL_WEIGHTS:
        ops["padded bmm"] = _padded(sizes, device)
    if device == "cpu" and dtype.itemsize == 2:
        ops |= {f"{name}, in fp32": partial(_widened, ops[name]) for name in ops if name != OURS}
        loops[f"loop of {product.__name__}, in fp32"] = _widened_into
    grad = torch.randn(rows, *batch, n, dtype=dtype, device=device)

    rivals: dict[str, Work]
    if backward:
        leaves = x.detach().requires_grad_(), w.detach().requires_grad_()
        rivals = {
            name: partial(torch.autograd.grad, op(*leaves), leaves, grad, retain_graph=True)
            for name, op in ops.items()
        }
    else:
        rivals = {name: partial(op, x, w) for name, op in ops.items()}
    for name, each in loops.items():
        rivals[name] = _loop(each, x, w, grad if backward else None, sizes)

    def reference(dtype: torch.dtype) -> object:
        return _loop(
            product, x.to(dtype), w.to(dtype), grad.to(dtype) if backward else None, sizes
        )()

    used = w[0].numel() * sum(map(bool, sizes))
    elements = x.numel() + grad.numel() + used + backward * (x.numel() + w.numel())
    flops = 2 * x.numel() * n * (1 + backward)
    return Contest(rivals, dtype, reference, Amount(dtype, flops, elements * x.element_size()))


def _rows(device: str, tiny: bool) -> Iterator[_Row]:
    for row in _ROWS:
        if row.device == device:
            yield replace(row, groups=10, rows=64, shape=(16,) * len(row.shape)) if tiny else row


def cases(device: str, tiny: bool) -> Iterator[Case]:
    for row in _rows(device, tiny):
        yield Case(row.id, row.describe(row.groups), partial(_contest, row, False))
        yield Case(f"{row.id}-grad", f"both gradients of {row.id}", partial(_contest, row, True))


def sweeps(device: str, tiny: bool) -> Iterator[Case]:
    """The same rows in fewer and in more groups."""
    for row in _rows(device, tiny):
        for groups in [round(row.groups * factor) for factor in SWEEP if row.id in _SWEPT]:
            yield Case(
                f"S-{row.id}-{groups}",
                row.describe(groups),
                partial(_contest, replace(row, groups=groups), False),
                Point(f"{row.id}: {row.describe('N')}", "groups", groups),
            )
