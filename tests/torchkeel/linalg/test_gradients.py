"""Derivatives of the linear algebra ops, in both modes and under torch.func."""

from functools import partial

import pytest
import torch

from linalg_cases import each_use, largest, positive
from torchkeel import linalg

# torch says this when a matrix product is the first thing that autograd's thread does.
pytestmark = pytest.mark.filterwarnings("ignore:Attempting to run cuBLAS")


@each_use
def test_gradients_are_torchs(any_device, use):
    for n in [2, 5, *largest(any_device)]:
        a = positive(3, n=n, device=any_device).requires_grad_()
        found, expected = use(linalg, a), use(torch.linalg, a)
        grad = torch.randn_like(expected)
        torch.testing.assert_close(*(torch.autograd.grad(y, a, grad) for y in (found, expected)))


@each_use
def test_against_finite_differences_to_second_order(any_device, use):
    def function(a):
        return use(linalg, (a + a.mT) / 2)

    a = positive(2, n=3, device=any_device).requires_grad_()
    assert torch.autograd.gradcheck(function, a, check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(function, a, check_fwd_over_rev=True, fast_mode=True)


@pytest.mark.parametrize("wanted", [(True, False), (False, True), (True, True)])
def test_solve_with_broadcasting(any_device, wanted):
    a = torch.randn(2, 1, 3, 3, dtype=torch.float64, device=any_device)
    b = torch.randn(4, 3, 2, dtype=torch.float64, device=any_device)
    inputs = [tensor.requires_grad_(flag) for tensor, flag in zip((a, b), wanted, strict=True)]
    assert torch.autograd.gradcheck(linalg.solve, inputs, check_forward_ad=True, fast_mode=True)


@each_use
@pytest.mark.parametrize(
    "transform",
    [
        torch.func.jacrev,
        torch.func.jacfwd,
        lambda f: torch.func.hessian(lambda a: f(a).square().sum()),
        lambda f: lambda a: torch.vmap(f, 1)(torch.stack([a, 2 * a], 1)),
    ],
    ids=["jacrev", "jacfwd", "hessian", "vmap"],
)
def test_torch_func(any_device, use, transform):
    def function(module, a):
        return use(module, (a + a.mT) / 2)

    a = positive(2, n=3, device=any_device)
    found, expected = (transform(partial(function, m))(a) for m in (linalg, torch.linalg))
    torch.testing.assert_close(found, expected)


def test_repeated_eigenvalues_have_a_finite_gradient(any_device):
    a = torch.eye(4, device=any_device, requires_grad=True)
    for values in (linalg.eigh(a).eigenvalues, linalg.eigvalsh(a)):
        torch.testing.assert_close(torch.autograd.grad(values.sum(), a)[0], a.detach())
