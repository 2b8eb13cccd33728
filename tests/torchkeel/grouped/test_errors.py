"""Bad input to the grouped ops gets an error that names it."""

import pytest
import torch

import torchkeel
from backends import is_gpu, path_variable
from grouped_cases import BMM, DOUBTFUL, FORMS, MM, MM_WEIGHT_GRAD, OUTER, assert_rounded
from tensors import dtype_id

each_form = pytest.mark.parametrize("form", FORMS, ids=str)
BAD_OFFSETS = [
    ([5, 3, 9], r"offs\[1\] is 3"),
    ([-1, 3, 9], r"offs\[0\] is -1"),
    ([1, 3, 10], "to 9"),
]


@pytest.mark.parametrize(
    ("form", "left", "right", "message"),
    [
        (MM, [9], [3, 4, 5], r"grouped_mm: x must be \[rows, k\].*found shape \[9\]"),
        (MM, [9, 4], [3, 1, 4, 5], r"w must be \[groups, k, n\]"),
        (MM, [9, 4], [3, 6, 5], "agree on k, found 4 and 6"),
        (MM, [9, 4], [2, 4, 5], "agree on the number of groups, found 2 and 3"),
        (MM_WEIGHT_GRAD, [4, 9], [10, 5], "agree on the number of rows, found 9 and 10"),
        (BMM, [9, 4], [3, 2, 5, 4], r"grouped_bmm: x must be \[rows, batch, k\]"),
        (BMM, [9, 2, 4], [3, 1, 5, 4], "agree on the batch size, found 2 and 1"),
        (BMM, [9, 2, 4], [3, 2, 4, 5], "agree on k, found 4 and 5"),
        (OUTER, [9, 2, 4], [9, 2], r"grouped_outer: b must be \[rows, batch, k\]"),
        (OUTER, [9, 2, 4], [8, 2, 4], "agree on the number of rows"),
    ],
)
def test_shapes(any_device, form, left, right, message):
    tensors = (torch.ones(shape, device=any_device) for shape in (left, right))
    with pytest.raises(RuntimeError, match=message):
        form(*tensors, torch.tensor([1, 3, 8], device=any_device))


@each_form
def test_types(any_device, form):
    left, right, offs = form.inputs([3, 6], any_device)
    with pytest.raises(RuntimeError, match=r"is float64 but \w is float32"):
        form(left, right.double(), offs)
    with pytest.raises(RuntimeError, match="must be float16, bfloat16, float32 or float64"):
        form(left.long(), right.long(), offs)
    with pytest.raises(RuntimeError, match=r"[wb] must be float16, .* found Float8"):
        form(left, right.to(torch.float8_e4m3fnuz), offs)
    with pytest.raises(RuntimeError, match="offs must be int32 or int64, found float32"):
        form(left, right, offs.float())
    with pytest.raises(RuntimeError, match=r"offs must be \[groups\], found shape \[1, 2\]"):
        form(left, right, offs[None])
    with pytest.raises(TypeError, match="offs must be tensors, found Tensor, Tensor, list"):
        form(left, right, [3, 9])
    with pytest.raises(torchkeel.UnsupportedError, match="dense"):
        form(left.to_sparse(), right, offs)


@each_form
@pytest.mark.parametrize(("offs", "message"), BAD_OFFSETS)
def test_offsets_are_checked_on_the_cpu_or_on_request(any_device, form, offs, message, monkeypatch):
    monkeypatch.setenv("TORCHKEEL_CHECK", "1" if is_gpu(any_device) else "0")
    left, right, _ = form.inputs([3, 3, 3], any_device)
    with pytest.raises(RuntimeError, match=message):
        form(left, right, torch.tensor(offs, device=any_device))


@each_form
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=dtype_id)
@pytest.mark.parametrize("case", DOUBTFUL)
def test_bad_offsets_on_a_gpu_give_nan_for_all_they_touch(gpu, form, dtype, case):
    ends, rows, groups = DOUBTFUL[case]
    sizes = [300] + [0] * (len(ends) - 1)
    left, right, _ = form.inputs(sizes, gpu, dtype, b=1, k=32, n=32)
    offs = torch.tensor(ends, device=gpu)
    found = form(left, right, offs)
    kept = rows if form.letters[2][0] == "r" else groups
    assert found[kept:].isnan().all()
    sound = offs.clamp(0, rows).cummax(0).values
    expected = form.reference(left, right, sound), form.reference(left.abs(), right.abs(), sound)
    assert_rounded(found[:kept], *(tensor[:kept] for tensor in expected))


@each_form
def test_bad_offsets_on_a_gpu_give_nan_in_the_gradients(gpu, form):
    left, right, _ = form.inputs([10, 10, 10], gpu)
    leaves = left.requires_grad_(), right.requires_grad_()
    out = form(left, right, torch.tensor([10, 20, 31], device=gpu))
    grads = torch.autograd.grad(out, leaves, torch.ones_like(out))
    for grad, word in zip(grads, form.letters, strict=False):
        axis, kept = ("r", 20) if "r" in word else ("g", 2)
        grad = grad.movedim(word.index(axis), 0)
        assert grad[:kept].isfinite().all()
        assert grad[kept:].isnan().all()


@each_form
@pytest.mark.parametrize("index", range(3))
def test_an_argument_left_on_the_cpu(real_gpu, form, index):
    inputs = list(form.inputs([3, 6], real_gpu))
    inputs[index] = inputs[index].cpu()
    name = ("ab" if form is OUTER else "xw")[index] if index < 2 else "offs"
    with pytest.raises(RuntimeError, match=f"{name} is on cpu"):
        form(*inputs)


@pytest.mark.parametrize("side", [2**25, 2**31], ids=["too-large", "overflows"])
def test_an_impossible_output_size(any_device, side):
    one = torch.ones(1, 1, 1, device=any_device)
    wide = one.expand(1, 1, side)
    with pytest.raises(torch.OutOfMemoryError, match="out of memory: grouped_outer could not"):
        OUTER(wide, wide, torch.ones(4, dtype=torch.int32, device=any_device))
    OUTER.check(*OUTER.inputs([3], any_device))


def test_a_misspelt_path(any_device, monkeypatch):
    variable = path_variable(any_device)
    monkeypatch.setenv(variable, "fastest")
    with pytest.raises(RuntimeError, match=f"{variable} is 'fastest'.*choose from: portable"):
        MM(*MM.inputs([3], any_device))
