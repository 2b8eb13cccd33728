"""Compares torch-scatter with torch's own reductions, values and gradients."""

import pytest
import torch
import torch_scatter
from torch.testing import assert_close

REDUCTIONS = {"sum": "sum", "mean": "mean", "min": "amin", "max": "amax", "mul": "prod"}
INDEX = [0, 0, 1, 1, 1, 3, 4, 4]
POINTERS = [0, 2, 5, 5, 6, 8]


def reference(source, index, reduction):
    empty = source.new_full((len(source), 5, source.size(2)), reduction == "mul")
    spread = index.view(1, -1, 1).expand_as(source)
    return empty.scatter_reduce(1, spread, source, REDUCTIONS[reduction], include_self=False)


def ported(form, source, index, reduction):
    if form == "scatter":
        return torch_scatter.scatter(source, index, 1, reduce=reduction)
    if form == "coo":
        return torch_scatter.segment_coo(source, index.expand(len(source), -1), reduce=reduction)
    return torch_scatter.segment_csr(source, index.new_tensor([POINTERS]), reduce=reduction)


FORMS = [
    (f, r) for f in ("scatter", "coo", "csr") for r in REDUCTIONS if r != "mul" or f == "scatter"
]
DTYPES = [torch.half, torch.bfloat16, torch.float, torch.double, torch.int, torch.long]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(("form", "reduction"), FORMS)
def test_values(device, form, reduction, dtype):
    # Every sum, mean and product of these is exact in each type.
    source = torch.randint(0, 2, (2, 8, 3), device=device).mul(6).to(dtype)
    index = torch.tensor(INDEX, device=device)
    expected = reference(source.double(), index, reduction).to(dtype)
    assert_close(ported(form, source, index, reduction), expected, rtol=0, atol=0)


@pytest.mark.parametrize(("form", "reduction"), FORMS)
def test_gradients(device, form, reduction):
    source = torch.randn(2, 8, 3, dtype=torch.double, device=device, requires_grad=True)
    index, weights = torch.tensor(INDEX, device=device), torch.randn_like(source[:, :5])
    results = ported(form, source, index, reduction), reference(source, index, reduction)
    assert_close(*(torch.autograd.grad(result, source, weights) for result in results))


def test_places_of_the_extremes(device):
    source, index = torch.randn(8, device=device), torch.tensor(INDEX, device=device)
    for function in torch_scatter.scatter_min, torch_scatter.scatter_max:
        values, places = function(source, index)
        assert places[2] == 8
        assert_close(torch.cat([source, source.new_zeros(1)])[places], values)


def test_out_is_written_in_place(device):
    source, out = torch.arange(8.0, device=device), torch.full((5,), 4.5, device=device)
    assert torch_scatter.scatter_max(source, torch.tensor(INDEX, device=device), out=out)[0] is out
    assert out.tolist() == [4.5, 4.5, 4.5, 5, 7]


def test_gathering(device):
    source = torch.randn(5, 3, device=device, requires_grad=True)
    index, pointers = (torch.tensor(values, device=device) for values in (INDEX, POINTERS))
    for result in (
        torch_scatter.gather_coo(source, index),
        torch_scatter.gather_csr(source, pointers),
    ):
        assert_close(result, source[index])
        assert torch.autograd.grad(result.sum(), source)[0][:, 0].tolist() == [2, 3, 0, 1, 2]


def test_its_own_message(device):
    source, index = torch.ones(2, 2, device=device), torch.zeros(2, 2, device=device).long()
    with pytest.raises(RuntimeError, match="Input mismatch"):
        torch_scatter.segment_coo(source[0], index)
