"""Turns a receipt into the list of units to compile."""

import itertools
from dataclasses import dataclass

from .. import backends
from .catalogue import Catalogue, Kernel
from .model import Receipt


@dataclass(frozen=True)
class Unit:
    """One instance of a kernel: one source file."""

    kernel: Kernel
    values: dict[str, str]
    flags: tuple[str, ...]

    @property
    def name(self) -> str:
        return ".".join((self.kernel.name, *self.values.values()))


def units(catalogue: Catalogue, receipt: Receipt, backend: str, architecture: str) -> list[Unit]:
    selected = []
    for kernel in catalogue.kernels:
        if backend not in kernel.backends or not {*kernel.families} <= {*receipt.families}:
            continue
        gpu_targets = receipt.gpu_targets.get(backend, ())
        flags = backends.ALL[backend].flags(kernel.needs, gpu_targets, architecture)
        if flags is None:
            continue
        # Axes trim tuned kernels only: the portable one is what a trimmed instance falls back to.
        choices = (
            [value for value in values if not kernel.needs or value in receipt.axes[axis]]
            for axis, values in kernel.axes.items()
        )
        selected += [
            Unit(kernel, dict(zip(kernel.axes, values, strict=True)), flags)
            for values in itertools.product(*choices)
        ]
    return selected
