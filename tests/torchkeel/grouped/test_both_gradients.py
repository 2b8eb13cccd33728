"""grouped_bmm makes both gradients in one call, and for thin weights on CUDA in one pass."""

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from grouped_cases import BMM, DOUBTFUL, OUTER, assert_rounded
from tensors import LAYOUTS, dtype_id, poison

each_dtype = pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=dtype_id)
SIZES = {
    "skewed": [700, 0, 130, 41, 1, 0, 0, 9],
    "tiny": [0, 1, 2, 1] * 60,
    "empty": [0, 0, 0],
    "long": [3, 9000],
}


def gradients(x, w, offs, grad):
    leaves = x.detach().requires_grad_(), w.detach().requires_grad_()
    out = BMM(*leaves, offs)
    poison(x), poison(w)
    return torch.autograd.grad(out, leaves, grad)


def defined(x, w, offs, grad):
    return BMM.reference(grad, w.mT, offs), OUTER.reference(grad, x, offs)


def inputs(sizes, device, dtype, batch, m, k, spare=70):
    x, w, offs = BMM.inputs(sizes, device, dtype, spare=spare, b=batch, k=k, n=m)
    return x, w, offs, torch.randn(len(x), batch, m, device=device, dtype=dtype)


def check(x, w, offs, grad):
    expected, scales = defined(x, w, offs, grad), defined(x.abs(), w.abs(), offs, grad.abs())
    for triple in zip(gradients(x, w, offs, grad), expected, scales, strict=True):
        assert_rounded(*triple)


@each_dtype
@pytest.mark.parametrize("sizes", SIZES)
@pytest.mark.parametrize(("batch", "m", "k"), [(1, 4, 4), (29, 16, 28), (5, 36, 8)])
def test_any_groups(any_device, dtype, sizes, batch, m, k):
    check(*inputs(SIZES[sizes], any_device, dtype, batch, m, k))


@each_dtype
@pytest.mark.parametrize(
    ("batch", "m", "k"),
    [(3, 768, 16), (2, 844, 20), (2, 3072, 4), (2, 3076, 8), (2, 12, 768), (401, 8, 4), (3, 6, 2)],
)
def test_weights_that_blocks_share_out_in_other_ways(real_gpu, dtype, batch, m, k):
    check(*inputs(SIZES["skewed"], real_gpu, dtype, batch, m, k))


@each_dtype
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("place", [0, 1, 3], ids=["x", "w", "grad"])
def test_any_layout(any_device, dtype, layout, place):
    given = [*inputs([40, 0, 9], any_device, dtype, 3, 20, 8)]
    given[place] = LAYOUTS[layout](given[place])
    check(*given)


@each_dtype
def test_what_is_not_finite_stays_in_its_own_sums(any_device, dtype):
    x, w, offs, grad = inputs([40, 30], any_device, dtype, 3, 20, 8)
    grad[3, 1, 0] = x[50, 2, 7] = w[1, 0, 19, 2] = grad[70:] = x[70:] = torch.nan
    found = gradients(x, w, offs, grad)
    expected = [tensor.to(dtype) for tensor in defined(x, w, offs, grad)]
    torch.testing.assert_close([*found], expected, equal_nan=True)


@each_dtype
def test_it_gives_the_same_bits_each_time(any_device, dtype):
    given = inputs(SIZES["long"], any_device, dtype, 2, 36, 8)
    torch.testing.assert_close(gradients(*given), gradients(*given), rtol=0, atol=0)


def test_the_error_of_millions_of_rows_is_that_of_torchs_product(real_gpu):
    x, w, offs, grad = inputs([2**22], real_gpu, torch.float32, 1, 16, 16)
    x.uniform_(), grad.uniform_()
    exact = OUTER.reference(grad, x, offs)
    results = gradients(x, w, offs, grad)[1], OUTER.reference(grad, x, offs, torch.float32)
    ours, torchs = ((result - exact).norm() for result in results)
    assert ours <= 4 * torchs


@pytest.mark.parametrize("case", DOUBTFUL)
def test_bad_offsets_on_a_gpu_give_nan_for_all_they_touch(gpu, case):
    ends, rows, groups = DOUBTFUL[case]
    x, w, _, grad = inputs([300] + [0] * (len(ends) - 1), gpu, torch.float32, 2, 20, 8, spare=0)
    offs = torch.tensor(ends, device=gpu)
    sound = offs.clamp(0, rows).cummax(0).values
    expected, scales = defined(x, w, sound, grad), defined(x.abs(), w.abs(), sound, grad.abs())
    found = gradients(x, w, offs, grad)
    for kept, *triple in zip((rows, groups), found, expected, scales, strict=True):
        assert triple[0][kept:].isnan().all()
        assert_rounded(*(tensor[:kept] for tensor in triple))


def test_its_work_is_counted():
    given = inputs([4, 5], "cpu", torch.float32, 3, 20, 8, spare=0)
    with FlopCounterMode(display=False) as counter:
        gradients(*given)
    counts = counter.get_flop_counts()["Global"]
    assert counts[torch.ops.torchkeel.grouped_bmm_backward] == 4 * 9 * 3 * 20 * 8


def test_its_fake_kernel_agrees(any_device):
    x, w, offs, grad = inputs([4, 5], any_device, torch.float32, 3, 20, 8)
    torch.library.opcheck(torch.ops.torchkeel.grouped_bmm_backward, (grad, x, w, offs))
