"""grouped_mm and experts with operands of 8 bits, against float64 on the dequantised values."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional
from torch.utils.flop_counter import FlopCounterMode

import torchkeel
from backends import is_gpu
from byte_cases import BYTES, FP8, Product, quantised, scales
from grouped_cases import MM
from tensors import dtype_id
from torchkeel import grouped_mm

WIDE = [torch.bfloat16, torch.float16, torch.float32]
FORMS = ["blocks", "columns", "groups", "one"]
SMALL = Product([5, 0, 9], k=130, n=20)


@given(
    st.lists(st.sampled_from([1, 0, 3, 6, 16, 32, 50, 70, 130]), min_size=1, max_size=3),
    st.tuples(*[st.sampled_from([260, 1, 7, 32, 128, 129, 200, 0])] * 2),
    st.tuples(st.sampled_from(BYTES), st.sampled_from(FORMS), st.booleans()),
    st.sampled_from([*WIDE, *FP8]),
)
def test_values_and_gradients(device, sizes, shape, storage, dtype):
    product = Product(sizes, *shape, *storage)
    found = product.check(product.arguments(device, dtype))
    assert found.dtype == (torch.bfloat16 if dtype in FP8 else dtype)


@pytest.mark.large
@pytest.mark.parametrize("along_k", [False, True])
@pytest.mark.parametrize("form", FORMS[:2])
@pytest.mark.parametrize("dtype", [torch.bfloat16, FP8[1]], ids=dtype_id)
def test_several_passes_and_blocks(device, dtype, form, along_k):
    product = Product([2, 600], 2300, 700, form=form, along_k=along_k)
    product.check(product.arguments(device, dtype))


@pytest.mark.parametrize("stored", FP8, ids=dtype_id)
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    ("sizes", "k", "n"),
    [
        ([700, 0, 1, 65], 1104, 136),
        ([2500, 0, 30] + [70] * 33, 400, 1000),
        ([4500, 129], 272, 1016),
    ],
    ids=["narrow", "wide", "paired"],
)
def test_large_products_of_fp8(real_gpu, stored, form, sizes, k, n):
    """Hopper's tensor cores have 14 bits for a sum of FP8, which must not show in bf16."""
    product = Product(sizes, k, n, stored, form)
    arguments = product.arguments(real_gpu, stored)
    x, w, offs = *(product.values(arguments, name) for name in "xw"), arguments["offs"]
    found, exact = grouped_mm(**arguments), MM.reference(x, w, offs)
    error, rounding = (found - exact).abs(), (exact.bfloat16() - exact).abs()
    assert (error <= rounding + 2**-10 * MM.reference(x.abs(), w.abs(), offs)).all()
    assert error.norm() <= 1.05 * rounding.norm()


@pytest.mark.parametrize("dtype", WIDE[:2], ids=dtype_id)
def test_many_groups_of_few_rows(gpu, dtype):
    product = Product([70, 0, 33, 1] + [2] * 8, 272, 144)
    product.check(product.arguments(gpu, dtype))


def test_a_sum_of_several_runs(device):
    product = Product([2], 4200, 3)
    product.check(product.arguments(device, torch.float32))


@pytest.mark.parametrize("dtype", [*WIDE, FP8[0]], ids=dtype_id)
@pytest.mark.parametrize("form", FORMS[:2])
def test_any_scales_lose_no_more_than_dequantising_first(device, dtype, form):
    product = Product([3, 70], form=form)
    arguments = product.arguments(device, dtype)
    for name in {"x_scale", "w_scale"} & {*arguments}:
        arguments[name] = torch.rand(*arguments[name].shape, 2, device=device)[..., 0] / 30
    x, w, offs = *(product.values(arguments, name) for name in "xw"), arguments["offs"]
    found, exact = grouped_mm(**arguments), MM.reference(x, w, offs)
    theirs = MM.reference(x, w, offs, found.dtype)
    assert (found - exact).norm() <= 2 * (theirs - exact).norm()


@pytest.mark.parametrize("stored", BYTES, ids=dtype_id)
@pytest.mark.parametrize("dtype", WIDE, ids=dtype_id)
def test_each_code_is_read_as_torch_reads_it(device, dtype, stored):
    w = torch.arange(256, device=device).to(torch.uint8).view(stored).view(1, 1, 256)
    one = torch.ones(1, device=device)
    found = grouped_mm(one[None].to(dtype), w, offs=one.int(), w_scale=one)
    torch.testing.assert_close(found, w[0].to(dtype), rtol=0, atol=0, equal_nan=True)
    # And at each place of a long row, whose other elements are 0.
    diagonal = w.view(torch.uint8)[0].diag_embed().view(stored).mT
    found = grouped_mm(one.expand(1, 256).to(dtype), diagonal, offs=one.int(), w_scale=one)
    torch.testing.assert_close(found, w[0].to(dtype), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.bfloat16, FP8[0]], ids=dtype_id)
@pytest.mark.parametrize("out_dtype", [torch.float16, torch.float32], ids=dtype_id)
def test_out_dtype_and_bias(device, dtype, out_dtype):
    arguments = SMALL.arguments(device, dtype) | {"out_dtype": out_dtype}
    plain = grouped_mm(**arguments)
    x, w = (SMALL.values(arguments, name) for name in "xw")
    exact = MM.reference(x, w, arguments["offs"])
    assert (plain - exact).norm() <= 4 * torch.finfo(out_dtype).eps * exact.norm()
    bias = torch.ones(3, 20, device=device, dtype=out_dtype)
    assert torch.allclose(grouped_mm(**arguments, bias=bias)[:14], plain[:14] + 1, atol=0.1)


def test_a_bad_offset_raises_or_gives_nan(device):
    arguments = SMALL.arguments(device, torch.bfloat16)
    arguments["offs"][1] = 2
    if is_gpu(device):
        assert grouped_mm(**arguments)[2:].isnan().all()
    else:
        with pytest.raises(RuntimeError, match=r"offs\[1\] is 2"):
            grouped_mm(**arguments)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda a: {"w_scale": None}, "w is float8_e4m3fn, so it needs w_scale"),
        (lambda a: {"x": a["x"].to(FP8[0])}, "x is float8_e4m3fn, so it needs x_scale"),
        (lambda a: {"x_scale": a["w_scale"][0, 0]}, "x_scale is for .* but x is bfloat16"),
        (lambda a: {"w": a["w"].bfloat16()}, "w_scale is for .* but w is bfloat16"),
        (lambda a: {"w_scale": a["w_scale"].half()}, "w_scale must be float32"),
        (lambda a: {"w_scale": a["w_scale"].mT}, r"w_scale has shape \[3, 1, 2\].*\[groups, n\]"),
        (lambda a: {"w_scale": a["w_scale"][1:]}, r"w_scale has shape \[2, 2, 1\]"),
        (lambda a: {"w_scale": a["w_scale"][..., None]}, r"w_scale has shape \[3, 2, 1, 1\]"),
        (lambda a: {"w_scale": 0.5}, "w_scale must be a tensor"),
        (lambda a: {"offs": None}, "offs must be a tensor"),
        (lambda a: {"x": a["x"].double()}, "must be float32 or narrower"),
        (lambda a: {"x": a["x"][:, 1:]}, "must agree on k"),
        (lambda a: {"w": a["w"][0]}, r"w must be \[groups, k, n\]"),
        (
            lambda a: {"x": a["x"].to(FP8[0]), "x_scale": a["w_scale"].flatten()},
            r"x_scale has shape \[6\].*\[rows\]",
        ),
    ],
)
def test_what_is_wrong_is_named(any_device, change, message):
    arguments = SMALL.arguments(any_device, torch.bfloat16)
    with pytest.raises((RuntimeError, TypeError), match=message):
        grouped_mm(**arguments | change(arguments))


@pytest.mark.parametrize("compiles", [False, True])
@pytest.mark.parametrize("name", ["x", "w", "x_scale", "w_scale"])
def test_a_gradient_that_does_not_exist_is_named(any_device, name, compiles):
    arguments = SMALL.arguments(any_device, FP8[0])
    arguments[name].requires_grad_()
    torch.compiler.reset()
    call = torch.compile(grouped_mm, backend="aot_eager") if compiles else grouped_mm
    out = call(**arguments)
    with pytest.raises(torchkeel.UnsupportedError, match=f": {name} gets no gradient"):
        out.sum().backward()


def test_with_torchs_tools(any_device):
    a = Product(**vars(SMALL) | {"stored": torch.int8}).arguments(any_device, torch.float32)
    inputs = a["x"].requires_grad_(), a["w"], a["offs"], None, a["w_scale"], torch.float32
    report = torch.library.opcheck(torch.ops.torchkeel.grouped_mm_scaled.default, inputs)
    assert {*report.values()} == {"SUCCESS"}
    torch.compiler.reset()
    with FlopCounterMode(display=False) as counter:
        expected = grouped_mm(**a)
    assert counter.get_total_flops() == 2 * 17 * 130 * 20
    compiled = torch.compile(grouped_mm, fullgraph=True, backend="aot_eager")
    assert torch.equal(compiled(**a), expected)
    lowered = grouped_mm(**a | {"x": a["x"].bfloat16()})
    with torch.autocast(any_device, torch.bfloat16):
        assert torch.equal(grouped_mm(**a), lowered)


@pytest.mark.parametrize("dtype", [torch.float32, FP8[0]], ids=dtype_id)
def test_experts(any_device, dtype):
    def random(*shape):
        """Small integers, whose sums are exact in any order."""
        return torch.randint(-7, 8, shape, device=any_device).float()

    index, weights = torch.randint(-1, 4, (9, 2), device=any_device), random(9, 2)
    given = {
        "x": random(9, 40).requires_grad_(),
        "up": quantised(random(4, 40, 24), FP8[0]),
        "down": quantised(random(4, 24, 40), torch.int8),
        "up_scale": scales(4, 24, device=any_device),
        "down_scale": scales(4, device=any_device),
    }
    if dtype in FP8:
        given["x"] = quantised(random(9, 40), dtype)
        given["x_scale"] = scales(9, device=any_device)
    wide = torch.bfloat16 if dtype in FP8 else dtype
    x, up, down = (Product.values(given, name).to(wide) for name in ("x", "up", "down"))
    rest = {"index": index, "weights": weights, "activation": functional.relu}
    found = torchkeel.experts(**given, **rest)
    expected = torchkeel.experts(x.requires_grad_(), up=up, down=down, **rest)
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    if dtype not in FP8:
        grads = (torch.autograd.grad(y.sum(), t) for y, t in ((found, given["x"]), (expected, x)))
        torch.testing.assert_close(*grads, rtol=0, atol=0)
    with pytest.raises(RuntimeError, match="so down_scale must be given"):
        torchkeel.experts(**given | {"down_scale": None}, **rest)


@pytest.mark.parametrize("stored", BYTES, ids=str)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, None], ids=str)
@pytest.mark.parametrize("form", ["one", "groups", "columns", "blocks"])
@pytest.mark.parametrize("along_k", [True, False])
def test_aligned_rows_over_many_tiles(real_gpu, stored, dtype, form, along_k):
    product = Product([70, 0, 1, 17, 130], 592, 272, stored, form, along_k)
    product.check(product.arguments(real_gpu, dtype or stored))
