"""The grouped ops lose no term, and round no worse than torch's own product in the same type."""

import pytest
import torch

from backends import STAND_IN
from grouped_cases import BMM, FORMS, MM, OUTER
from tensors import DTYPES, LAYOUTS, dtype_id

each_form = pytest.mark.parametrize("form", FORMS, ids=str)
each_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=dtype_id)


@pytest.mark.large
@each_form
@each_dtype
@pytest.mark.parametrize("layout", ["contiguous", "transposed"])
def test_every_term_counts_once(device, form, dtype, layout):
    left, right, offs = form.inputs([1100, 0, 3, 129], device, dtype, spare=5, b=1, k=1064, n=72)
    form.check_exactly(left, LAYOUTS[layout](right), offs)


@pytest.mark.large(
    unless=lambda form, dtype, terms, **_: (
        terms == 16392 and dtype in (torch.bfloat16, torch.float32) and form in (BMM, OUTER)
    )
)
@each_form
@each_dtype
@pytest.mark.parametrize("terms", [16384, 16392, 33000])
def test_every_term_of_a_sum_in_several_runs_counts_once(device, form, dtype, terms):
    form.check_exactly(*form.long_sum(terms, device, dtype))


@each_form
@each_dtype
def test_several_runs_in_a_gpus_widest_tiles(real_gpu, form, dtype):
    form.check_exactly(*form.long_sum(33000, real_gpu, dtype, width=2304))


@pytest.mark.parametrize("batch", [3, 900], ids=["in-pieces", "whole"])
def test_a_long_sum_in_a_gpus_smallest_tiles(real_gpu, batch):
    OUTER.check_exactly(*OUTER.inputs([8, 9000], real_gpu, b=batch, k=4, n=5))


@each_dtype
def test_infinity_outlasts_the_end_of_a_run(device, dtype):
    left, right, offs = OUTER.long_sum(33000, device, dtype)
    left[9] = torch.inf
    assert (OUTER(left, right.abs() + 1, offs)[1] == torch.inf).all()


def allowance(dtype):
    """Over torch's error. In 16 bits that is one rounding; in more, the order of the sum counts."""
    return 1.1 if dtype.itemsize == 2 else 4


def randomise(*tensors, draw):
    for tensor in tensors:
        tensor.copy_(draw(tensor.shape, dtype=torch.float64, device=tensor.device))


@each_form
@each_dtype
def test_the_error_is_that_of_torchs_product(device, form, dtype):
    left, right, offs = form.inputs([200, 0, 3, 129], device, dtype, b=2, k=200, n=72)
    randomise(left, right, draw=torch.randn)
    ours, torchs = form.errors(left, right, offs)
    assert ours <= allowance(dtype) * torchs


@pytest.mark.large(unless=lambda dtype, **_: dtype == torch.float32)
@pytest.mark.parametrize("form", [MM, OUTER], ids=str)
@each_dtype
def test_the_error_of_millions_of_terms_is_that_of_torchs_product(device, form, dtype):
    """The terms have one sign, so that a rounding which always goes one way adds up."""
    terms = 2**22 if device != "cpu" else 2**16
    left, right, offs = form.long_sum(
        terms, device, dtype, 64 if device != "cpu" else 32 if STAND_IN else 8
    )
    randomise(left, right, draw=torch.rand)
    ours, torchs = form.errors(left / 8, right / 8, offs)
    assert ours <= allowance(dtype) * torchs


@pytest.mark.large
def test_small_terms_of_a_long_sum_are_not_lost_behind_a_large_one(device):
    """A running sum in float32 would stall at the first term, and end at 0."""
    terms = 2**19
    left, right, offs = OUTER.long_sum(terms, device, torch.bfloat16, 1 if device == "cpu" else 32)
    left.fill_(1), right.fill_(1)
    left[8], left[-1] = 2**30, -(2**30)
    assert (OUTER(left, right, offs)[1] > 0.9 * terms).all()


@each_form
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=dtype_id)
def test_subnormal_numbers_are_kept_wherever_torch_keeps_them(device, form, dtype):
    left, right, offs = form.inputs([64], device, dtype, b=1, k=64, n=64)
    left.fill_(torch.finfo(dtype).tiny / 4), right.fill_(1024)
    exact, found = form.reference(left, right, offs), form(left, right, offs)
    flushes = dtype == torch.bfloat16 and not form.reference(left, right, offs, dtype).any()
    assert torch.equal(found.double(), exact) or (flushes and not found.any())


@each_form
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=dtype_id)
def test_the_number_of_threads_changes_no_bit(cpu, form, dtype):
    left, right, offs = form.inputs([700, 7, 90], cpu, dtype, b=1, k=1064, n=136)
    leaves = left.requires_grad_(), right.requires_grad_()

    def step(threads):
        torch.set_num_threads(threads)
        out = form(left, right, offs)
        return out, *torch.autograd.grad(out, leaves, out)

    torch.testing.assert_close(step(1), step(3), rtol=0, atol=0)
