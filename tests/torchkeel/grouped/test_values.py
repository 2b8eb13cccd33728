"""The grouped ops against a float64 reference, on every path."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from backends import is_gpu
from grouped_cases import BMM, FORMS, MM, MM_WEIGHT_GRAD, OUTER, assert_rounded
from tensors import DTYPES, LAYOUTS, dtype_id, poison

each_form = pytest.mark.parametrize("form", FORMS, ids=str)
each_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=dtype_id)
# One type that takes tensor cores and AMX, and one that doesn't.
two_dtypes = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=dtype_id)

widths = st.integers(0, 70) | st.integers(1, 36).map(lambda n: 8 * n)
layouts = st.sampled_from(list(LAYOUTS))


@each_form
@given(
    dtype=st.sampled_from(DTYPES),
    sizes=st.lists(st.integers(0, 20) | st.integers(0, 200), max_size=5),
    shape=st.fixed_dictionaries(
        {"spare": st.sampled_from([0, 1, 130]), "b": st.integers(0, 3), "k": widths, "n": widths}
    ),
    views=st.tuples(layouts, layouts),
    index_type=st.sampled_from([torch.int32, torch.int64]),
)
def test_any_shape_and_layout(device, form, dtype, sizes, shape, views, index_type):
    left, right, offs = form.inputs(sizes, device, dtype, **shape)
    form.check(LAYOUTS[views[0]](left), LAYOUTS[views[1]](right), offs.to(index_type))


@pytest.mark.emulated
@each_form
@each_dtype
@pytest.mark.parametrize("layout", ["contiguous", "transposed"])
def test_many_tiles_and_passes(device, form, dtype, layout):
    left, right, offs = form.inputs([620, 0, 3, 129], device, dtype, spare=5, b=1, k=1064, n=136)
    form.check(left, LAYOUTS[layout](right), offs)


@pytest.mark.emulated
@each_form
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=dtype_id)
@pytest.mark.parametrize("layout", ["contiguous", "transposed"])
def test_rows_that_are_whole_cache_lines(gpu, form, dtype, layout):
    # 448 rows in all, so that a transposed operand's are too.
    left, right, offs = form.inputs([0, 131, 1, 300, 7], gpu, dtype, spare=9, b=2, k=160, n=288)
    right = LAYOUTS[layout](right)
    for tensor, word in zip((left, right), form.letters, strict=False):
        if "r" in word:
            tensor.movedim(word.index("r"), 0)[-9:] = torch.nan
    form.check(left, right, offs)


@pytest.mark.emulated
@each_form
@two_dtypes
def test_long_sums_and_wide_rows(device, form, dtype):
    form.check(*form.inputs([2100, 40], device, dtype, b=2, k=24, n=72))
    left, right, offs = form.inputs([9, 40], device, dtype, b=2, k=40, n=1300)
    form.check(left, right, offs)
    form.check(left, LAYOUTS["transposed"](right), offs)


@pytest.mark.emulated
@pytest.mark.parametrize("form", [MM_WEIGHT_GRAD, OUTER], ids=str)
def test_long_groups_whose_sums_are_cut_into_pieces(gpu, form):
    sizes = [513, 0, 9001, 512, 3, 1025]
    inputs = form.inputs(sizes, gpu, torch.float32, spare=700, b=2, k=110, n=122)
    form.check(*inputs)
    assert torch.equal(form(*inputs), form(*inputs))


@pytest.mark.large
@each_form
@each_dtype
@pytest.mark.parametrize("layout", ["contiguous", "transposed"])
def test_more_tiles_than_a_gpu_runs_at_once(gpu, form, dtype, layout):
    sizes = [2500, 0, 1, 64, 65, 128, 700] + [70] * 33
    left, right, offs = form.inputs(sizes, gpu, dtype, spare=200, b=2, k=456, n=1000)
    form.check(left, LAYOUTS[layout](right), offs)


@pytest.mark.parametrize("form", [MM, BMM], ids=str)
@pytest.mark.parametrize("layout", ["contiguous", "transposed"])
@pytest.mark.parametrize(("n", "dtype"), [(696, torch.bfloat16), (1024, torch.float16)], ids=str)
def test_groups_so_large_that_blocks_share_their_weights(real_gpu, form, layout, n, dtype):
    sizes = [2300, 0, 20, 4500, 1153, 128]
    left, right, offs = form.inputs(sizes, real_gpu, dtype, spare=300, b=3, k=328, n=n)
    form.check(left, LAYOUTS[layout](right), offs)


@pytest.mark.parametrize("k", [8, 63, 64, 72, 128, 129, 200, 16384 + 72])
@pytest.mark.parametrize("n", [456, 509])
def test_wide_tiles_lose_no_term_at_any_depth(real_gpu, k, n):
    x, w, offs = MM.inputs([9000, 0, 77, 2200], real_gpu, torch.float16, spare=3, k=k, n=n)
    MM.check_exactly(x, LAYOUTS["transposed"](w), offs)


@pytest.mark.parametrize("form", [MM, BMM], ids=str)
@pytest.mark.parametrize("layout", ["contiguous", "transposed"])
@pytest.mark.parametrize("k", [5, 16, 17])
def test_wide_products_of_few_terms(gpu, form, layout, k):
    left, right, offs = form.inputs([190, 0, 130], gpu, spare=3, b=2, k=k, n=250)
    form.check(left, LAYOUTS[layout](right), offs)


@each_dtype
@pytest.mark.parametrize("layout", ["contiguous", "transposed"])
def test_products_of_few_columns(gpu, dtype, layout):
    left, right, offs = MM.inputs([130, 0, 51], gpu, dtype, spare=3, b=1, k=37, n=13)
    MM.check(left, LAYOUTS[layout](right), offs)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=dtype_id)
def test_a_result_larger_than_a_gpus_cache(real_gpu, dtype):
    BMM.check(*BMM.inputs([700, 0, 333], real_gpu, dtype, spare=3, b=64, k=12, n=520))


@pytest.mark.large
@each_form
@two_dtypes
def test_a_group_large_enough_for_torchs_gemm(any_device, form, dtype):
    form.check(*form.inputs([3, 1030, 5], any_device, dtype, spare=2, b=2, k=1024, n=1032))


@pytest.mark.emulated
@each_form
@two_dtypes
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("k", "n"), [(7, 13), (72, 136)])
def test_views(device, form, dtype, layout, k, n):
    left, right, offs = form.inputs([5, 0, 70], device, dtype, spare=2, k=k, n=n)
    strided_offs = torch.stack([offs, offs * 0], 1)[:, 0]
    form.check(LAYOUTS[layout](left), LAYOUTS[layout](right), strided_offs)


@pytest.mark.emulated
@each_form
@two_dtypes
def test_broadcast_views(device, form, dtype):
    left, right, offs = form.inputs([5, 0, 70], device, dtype, k=40, n=48)
    for dim in range(right.dim()):
        spread = [t.narrow(dim % t.dim(), 0, 1).expand_as(t) for t in (left, right)]
        form.check(spread[0], right, offs)
        form.check(left, spread[1], offs)


@pytest.mark.emulated
@each_form
@each_dtype
@pytest.mark.parametrize(
    ("sizes", "shape"),
    [
        ([16, 16, 16], {"spare": 16}),
        ([0, 5, 0, 17, 0], {}),
        ([4, 4], {"k": 0}),
        ([4, 4], {"n": 0}),
        ([0, 0], {}),
        ([0, 0], {"spare": 9}),
        ([], {"spare": 9}),
    ],
    ids=["rows-past-the-end", "empty-groups", "k=0", "n=0", "no-rows", "only-spare", "no-groups"],
)
def test_work_that_is_empty_gives_exact_zeros(device, form, dtype, sizes, shape):
    form.check(*form.inputs(sizes, device, dtype, **{"k": 64, "n": 32, **shape}))


@pytest.mark.emulated
@each_form
@two_dtypes
def test_nan_stays_in_its_own_group(device, form, dtype):
    left, right, offs = form.inputs([21, 30, 0, 9], device, dtype, spare=7, k=64, n=48)
    clean = form(left, right, offs)
    for tensor, word in zip((left, right), form.letters, strict=False):
        if "r" in word:
            rows = tensor.movedim(word.index("r"), 0)
            rows[21:51] = rows[60:] = torch.nan
        else:
            tensor[1:3] = torch.nan
    clean[slice(21, 51) if form.letters[2][0] == "r" else 1] = torch.nan
    torch.testing.assert_close(form(left, right, offs), clean, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=dtype_id)
def test_every_16_bit_value_converts_and_rounds_as_in_torch(device, dtype):
    x = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype).to(device)[:, None]
    if dtype == torch.bfloat16:  # the CPU's bf16 instructions take subnormal values as zero
        x = x[~(x.abs() < 2**-100)][:, None]
    w = torch.tensor([[[1, 1.5, 0.3, 1 / 512]]], dtype=dtype, device=device)
    found = MM(x, w, torch.tensor([len(x)], device=device))
    expected = (x.float() * w[0].float()).to(dtype)
    torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.large(unless=lambda device, dtype: device[1] == "portable" and dtype.itemsize == 2)
@two_dtypes
def test_70000_groups(device, dtype):
    sizes = torch.randint(0, 3, [70_000], device=device)
    offs, group = sizes.cumsum(0), torch.repeat_interleave(sizes)
    k, n = (32, 32) if is_gpu(device) else (8, 4)
    x, y = (torch.randn(len(group), width, device=device).to(dtype) for width in (k, n))
    w = torch.randn(70_000, k, n, device=device).to(dtype)

    terms = x.double()[:, :, None] * w.double()[group]
    poison(y)
    assert_rounded(MM(x, w, offs), terms.sum(1), terms.abs().sum(1))

    terms = x.double()[:, :, None] * y.double()[:, None]
    sums = [torch.zeros_like(w).double().index_add_(0, group, t) for t in (terms, terms.abs())]
    poison(w)
    assert_rounded(MM_WEIGHT_GRAD(x.T, y, offs), *sums)


@pytest.mark.parametrize("form", [BMM, OUTER], ids=str)
def test_batch_of_70000(device, form):
    form.check(*form.inputs([2, 1], device, b=70_000, k=3, n=2))


@each_form
def test_inputs_past_2_to_the_31(device, form):
    left, right, offs = form.inputs([2, 1, 2], device, torch.bfloat16, b=2, k=40, n=32)
    # Only the pages that the views touch are ever committed.
    storage = torch.empty(2**31 + 2**20, dtype=torch.bfloat16, device=device)
    spread = []
    for start, tensor, word in zip((0, 2**18), (left, right), form.letters, strict=False):
        dim = word.index("r" if "r" in word else "g")
        rows = tensor.movedim(dim, 0).contiguous()
        strides = (2**31 // (len(rows) - 1), *rows.stride()[1:])
        spread.append(storage.as_strided(rows.shape, strides, start).copy_(rows).movedim(0, dim))
    form.check(*spread, offs)


@pytest.mark.large
def test_output_past_2_to_the_31(gpu):
    x, w, offs = MM.inputs([2**19, 150], gpu, torch.bfloat16, spare=3, k=8, n=4096)
    found = MM(x, w, offs)[-200:]
    x, offs = x[-200:], offs - (len(x) - 200)
    assert_rounded(found, MM.reference(x, w, offs), MM.reference(x.abs(), w.abs(), offs))


@each_form
@two_dtypes
def test_the_same_bits_every_time(device, form, dtype):
    inputs = form.inputs([300, 7, 90], device, dtype, k=136, n=200)
    first = form(*inputs)
    assert all(torch.equal(form(*inputs), first) for _ in range(20))
