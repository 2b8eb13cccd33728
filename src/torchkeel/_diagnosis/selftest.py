"""Runs every op on every usable device, and compares it with a float64 reference on the CPU."""

import itertools
from collections.abc import Collection, Iterator
from typing import Any

import torch

from .._core import kernels
from .._ops.attention import cases as attention
from .._ops.case import Case
from .._ops.grouped import cases as grouped
from .._ops.linalg import cases as linalg

# The largest error allowed, as a share of the reference's norm.
_TOLERANCE = {torch.float16: 2e-3, torch.bfloat16: 2e-2, torch.float32: 1e-5, torch.float64: 1e-12}


def cases(families: Collection[str]) -> Iterator[Case]:
    for family in grouped, attention, linalg:
        yield from family.cases(families)


def _results(case: Case, device: str, dtype: torch.dtype, exact: bool) -> Iterator[torch.Tensor]:
    """The output and each gradient, from the same random numbers whoever computes them."""
    generator = torch.Generator().manual_seed(0)

    def random(shape: tuple[int, ...]) -> torch.Tensor:
        values = torch.randn(shape, generator=generator).to(dtype)
        return values.double() if exact else values.to(device)

    inputs = [random(shape).requires_grad_(case.differentiable) for shape in case.shapes]
    out = (case.reference if exact else case.op)(*inputs)
    grads = torch.autograd.grad(out, inputs, random(out.shape)) if case.differentiable else ()
    return (tensor.detach().cpu().double() for tensor in (out, *grads))


def _check(case: Case, device: str, dtype: torch.dtype) -> dict[str, Any]:
    error, distance = None, None
    try:
        pairs = zip(*(_results(case, device, dtype, exact) for exact in (False, True)), strict=True)
        worst = torch.stack(
            [torch.dist(found, right) / right.norm() for found, right in pairs]
        ).max()
        distance = float(worst) if worst.isfinite() else None
        if not worst <= _TOLERANCE[dtype]:
            error = f"off by {worst:.1e}, where {_TOLERANCE[dtype]:.0e} is allowed"
    except RuntimeError as raised:
        error = f"{type(raised).__name__}: {raised}"
    name = str(dtype).removeprefix("torch.")
    return {"op": case.name, "device": device, "dtype": name, "distance": distance, "error": error}


def _has(device: str, dtype: torch.dtype) -> bool:
    """Some of Intel's GPUs have no float64."""
    doubtful = dtype == torch.float64 and device.startswith("xpu")
    return not doubtful or bool(torch.xpu.get_device_properties(device).has_fp64)


def run(report: dict[str, Any]) -> list[dict[str, Any]]:
    """Checks what each backend's receipt has, on the devices that `doctor` found usable."""
    kernels.ON_FIRST_USE.clear()  # whose warning asks for this very test
    checks = []
    for backend in report["backends"]:
        receipts = filter(None, (library.get("receipt") for library in backend["libraries"]))
        families = {family for receipt in receipts for family in receipt["families"]}
        devices = [device["device"] for device in backend["devices"] if device["path"]]
        for device, case in itertools.product(devices, cases(families)):
            checks += [_check(case, device, dtype) for dtype in case.dtypes if _has(device, dtype)]
    return checks


def describe(checks: list[dict[str, Any]]) -> list[str]:
    lines = []
    for (device, op), group in itertools.groupby(checks, lambda c: (c["device"], c["op"])):
        results = list(group)
        passed = [f"{c['dtype']} {c['distance']:.0e}" for c in results if c["error"] is None]
        failed = [f"{'':7}{c['dtype']}: {c['error']}" for c in results if c["error"] is not None]
        lines += [f"{'FAIL' if failed else 'ok':5}{device:8}{op:38}{', '.join(passed)}", *failed]
    return lines
