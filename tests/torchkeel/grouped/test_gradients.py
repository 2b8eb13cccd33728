"""Derivatives of the grouped ops: every order, both modes, and under torch.func."""

import pytest
import torch

from grouped_cases import BMM, FORMS, MM, assert_rounded
from tensors import DTYPES, LAYOUTS, dtype_id, poison

each_form = pytest.mark.parametrize("form", FORMS, ids=str)


def gradients(function, left, right, offs, grad):
    left, right = left.detach().requires_grad_(), right.detach().requires_grad_()
    return torch.autograd.grad(function(left, right, offs), (left, right), grad)


def small(form, device):
    return form.inputs([2, 0, 3], device, torch.float64, spare=1, b=2, k=3, n=2)


@each_form
@pytest.mark.parametrize("dtype", DTYPES, ids=dtype_id)
@pytest.mark.parametrize("layout", ["contiguous", "transposed"])
@pytest.mark.parametrize("of_sum", [False, True], ids=["random", "stride-0"])
def test_first_derivatives(device, form, dtype, layout, of_sum):
    left, right, offs = form.inputs([16, 0, 16, 16], device, dtype, spare=16, k=40, n=56)
    right = LAYOUTS[layout](right)
    out = form(left, right, offs)
    grad = out.new_ones(()).expand_as(out) if of_sum else torch.randn_like(out)
    wide = left.double(), right.double(), offs, grad.double()
    expected = gradients(form.reference, *wide)
    scales = gradients(form.reference, *(tensor.abs() for tensor in wide))
    poison(left)
    poison(right)
    for triple in zip(gradients(form, left, right, offs, grad), expected, scales, strict=True):
        assert_rounded(*triple)


@each_form
def test_first_and_second_derivatives_match_finite_differences(any_device, form):
    left, right, offs = small(form, any_device)
    inputs = left.requires_grad_(), right.requires_grad_(), offs
    assert torch.autograd.gradcheck(form, inputs, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(form, inputs, check_fwd_over_rev=True)


@each_form
def test_fourth_derivatives(device, form):
    left, right, offs = small(form, device)
    leaves = left.requires_grad_(), right.requires_grad_()

    def repeatedly(function):
        values = [function(left, right, offs)]
        for _ in range(4):
            loss = sum(value.sin().sum() for value in values) / 8
            values = torch.autograd.grad(loss, leaves, create_graph=True)
        return values

    torch.testing.assert_close(repeatedly(form), repeatedly(form.reference))


@each_form
def test_torch_func(any_device, form):
    left, right, offs = small(form, any_device)

    def energy(function):
        return lambda a, b: function(a, b, offs).sin().sum()

    found = torch.func.hessian(energy(form), argnums=(0, 1))(left, right)
    expected = torch.autograd.functional.hessian(energy(form.reference), (left, right))
    torch.testing.assert_close(found, expected)

    stack = torch.stack([left, left * 2], -1)
    mapped = torch.func.vmap(form, in_dims=(-1, None, None))(stack, right, offs)
    torch.testing.assert_close(mapped[1], form.reference(left * 2, right, offs))


@pytest.mark.parametrize("form", [MM, BMM], ids=str)
@pytest.mark.parametrize("layout", ["contiguous", "transposed"])
def test_a_weights_gradient_is_stored_as_the_weight_is(any_device, form, layout):
    x, w, offs = form.inputs([4, 5], any_device)
    w = LAYOUTS[layout](w)
    _, grad = gradients(form, x, w, offs, form(x, w, offs))
    assert grad.stride() == w.stride()


@each_form
def test_a_gradient_is_recorded_only_when_wanted(any_device, form):
    left, right, offs = small(form, any_device)
    assert not form(left, right, offs).requires_grad
    right.requires_grad_()
    assert form(left, right, offs).requires_grad
    with torch.no_grad():
        assert not form(left, right, offs).requires_grad
    with torch.inference_mode():
        assert not form(left, right, offs).requires_grad
