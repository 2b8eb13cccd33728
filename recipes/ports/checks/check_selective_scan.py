"""Compares mamba-ssm's CUDA extension with the package's own reference, values and gradients."""

import pytest
import torch
from mamba_ssm.ops.selective_scan_interface import selective_scan_fn, selective_scan_ref

BATCH, CHANNELS, STATES = 2, 6, 8
# As a share of the norm.
ERRORS = {torch.float32: 1e-4, torch.float16: 3e-3, torch.bfloat16: 2e-2}


def drawn(length, dtype, weights, varies, gated):
    def normal(*shape, dtype=dtype):
        return torch.randn(shape, dtype=dtype, device="cuda")

    def projection():
        if not varies:
            return normal(CHANNELS, STATES, dtype=weights)
        # Its backward kernel misplaces the gradient of a second complex group, in any build.
        groups, width = (1, 2 * length) if weights.is_complex else (2, length)
        return normal(BATCH, groups, STATES, width)

    inputs = {name: normal(BATCH, CHANNELS, length) for name in ("u", "delta", *["z"] * gated)}
    inputs |= {name: normal(CHANNELS, dtype=torch.float32) for name in ("D", "delta_bias")}
    inputs |= {"A": -torch.rand(CHANNELS, STATES, dtype=weights, device="cuda") - 0.1}
    inputs |= {"B": projection(), "C": projection()}
    return {name: tensor.requires_grad_() for name, tensor in inputs.items()}


@pytest.mark.parametrize("dtype", ERRORS, ids=str)
@pytest.mark.parametrize("weights", [torch.float32, torch.complex64], ids=str)
@pytest.mark.parametrize(
    ("length", "varies", "gated"), [(37, False, False), (256, True, False), (600, True, True)]
)
def test_values_and_gradients(dtype, weights, length, varies, gated):
    torch.manual_seed(0)
    inputs = drawn(length, dtype, weights, varies, gated)
    wide = {name: t.to(torch.promote_types(t.dtype, torch.float32)) for name, t in inputs.items()}
    given = torch.randn_like(inputs["u"])

    def results(scan, inputs):
        out, state = scan(**inputs, delta_softplus=True, return_last_state=True)
        gradients = torch.autograd.grad(out, [*inputs.values()], given.to(out.dtype))
        # Its kernel leaves a constant B out of the state.
        return {"out": out, **dict(zip(inputs, gradients, strict=True))} | (
            {"state": state} if varies else {}
        )

    found = results(selective_scan_fn, inputs)
    for name, expected in results(selective_scan_ref, wide).items():
        assert (found[name] - expected).norm() <= ERRORS[dtype] * expected.norm(), name


def test_its_own_message_reaches_python():
    inputs = drawn(8, torch.float32, torch.float32, True, False)
    with pytest.raises(RuntimeError, match="delta must have shape"):
        selective_scan_fn(**inputs | {"delta": inputs["delta"][:1]})
