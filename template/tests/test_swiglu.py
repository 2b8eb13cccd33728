import os

import pytest
import torch
from keel_template import swiglu


@pytest.fixture
def device():
    """`keel matrix` runs the tests once for each device that is present."""
    torch.manual_seed(0)
    return os.environ.get("KEEL_DEVICE", "cpu")


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize("rows", [0, 1, 3000])
def test_values(device, dtype, rows):
    gate, up = torch.randn(rows, 14, device=device).to(dtype).chunk(2, dim=1)
    expected = torch.nn.functional.silu(gate.double()) * up.double()
    torch.testing.assert_close(swiglu(gate, up), expected.to(dtype))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_extremes(device, dtype):
    special = torch.tensor([torch.nan, torch.inf, -torch.inf, 1e30, -1e30])
    gate = torch.cat([special, torch.linspace(-800, 800, 20001)]).to(device, dtype)
    expected = torch.nn.functional.silu(gate.double()).to(dtype)
    torch.testing.assert_close(swiglu(gate, torch.ones_like(gate)), expected, equal_nan=True)


def test_gradients_and_tracing(device):
    options = {"device": device, "dtype": torch.float64, "requires_grad": True}
    inputs = torch.randn(3, 5, **options), torch.randn(3, 5, **options)
    assert torch.autograd.gradcheck(swiglu, inputs)
    assert torch.autograd.gradgradcheck(swiglu, inputs)
    torch.library.opcheck(torch.ops.keel_template.swiglu, inputs)


def test_errors_name_the_argument(device):
    gate = torch.ones(2, device=device)
    with pytest.raises(RuntimeError, match=r"up has shape \[3\] but gate has \[2\]"):
        swiglu(gate, gate.new_ones(3))
    with pytest.raises(RuntimeError, match="gate is int64"):
        swiglu(gate.long(), gate.long())
