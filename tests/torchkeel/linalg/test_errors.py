"""Bad input to the linear algebra ops, items that fail, and `out`."""

import itertools
import re

import pytest
import torch
from torch.linalg import LinAlgError

import torchkeel
from backends import backend_of, is_gpu
from linalg_cases import check_all, check_cholesky, check_solve, each_dtype, largest, positive
from torchkeel import linalg

each_name = pytest.mark.parametrize("name", linalg.__all__)


def call(name, a, module=linalg, **options):
    return getattr(module, name)(*[a] * (2 if "solve" in name else 1), **options)


@each_name
@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_a_bad_matrix_argument(any_device, name):
    eye = torch.eye(2, device=any_device)
    for a, message in [
        (eye[0], "The input tensor A must have at least 2 dimensions"),
        (eye[:1], "A must be batches of square matrices, but they are 1 by 2 matrices"),
    ]:
        with pytest.raises(RuntimeError, match=f"^linalg.{name}: {message}"):
            call(name, a)
    for dtype in (torch.float16, torch.int64, torch.float8_e4m3fn):
        message = f"^linalg.{name}: A must be float32, float64 or complex, found {dtype}"
        with pytest.raises(torchkeel.UnsupportedError, match=message):
            call(name, eye.to(dtype))
    nested = torch.nested.nested_tensor([eye, eye[:1]])
    with pytest.raises(torchkeel.UnsupportedError, match="A is a nested tensor"):
        call(name, nested)
    with pytest.raises(TypeError, match="A must be a tensor, found list"):
        call(name, eye.tolist())
    with pytest.raises(torchkeel.UnsupportedError, match="takes dense tensors"):
        call(name, eye.to_sparse())


def test_other_bad_arguments(any_device):
    a = torch.eye(2, device=any_device).repeat(3, 1, 1)
    for b, left, message in [
        (a.double(), True, "B is float64 but A is float32"),
        (a[0, 0, 0], True, "B must have at least 1 dimension"),
        (a[:, :1], True, "Incompatible shapes of A and B for the equation AX = B (2x2 and 1x2)"),
        (a[0, 0], False, "Incompatible shapes of A and B for the equation XA = B (2x2 and 2x1)"),
        (a[:2], True, "must match the size"),
        *([(a.cpu(), True, f"B is on cpu but A is on {any_device}")] if not a.is_cpu else []),
    ]:
        with pytest.raises(RuntimeError, match=re.escape(message)):
            linalg.solve(a, b, left=left)
    with pytest.raises(RuntimeError, match="Expected UPLO argument to be 'L' or 'U', but got x"):
        linalg.eigh(a, "x")


@pytest.mark.parametrize("name", ["solve", "solve_ex"])
def test_only_the_matrix_is_on_the_cpu(real_gpu, name):
    for a in (torch.eye(2), torch.eye(2).repeat(3, 1, 1)):
        with pytest.raises(RuntimeError, match=f"B is on {real_gpu}:. but A is on cpu"):
            getattr(linalg, name)(a, torch.ones(3, 2, 1, device=real_gpu))


@pytest.mark.parametrize("name", ["eigh", "eigvalsh"])
def test_an_order_past_the_limit_is_refused_with_the_limit(any_device, name):
    if backend_of(any_device) != "cuda" or torch.cuda.mem_get_info()[0] < 2**35:
        pytest.skip("needs cuSOLVER, and room for the vectors")
    a = torch.ones(1, 1, device=any_device).expand(50_000, 50_000)
    with pytest.raises(torchkeel.UnsupportedError, match=r"up to \d{5} by \d{5}, found 50000"):
        call(name, a)
    check_all(positive(n=70, device=any_device))


def test_the_operators_check_for_themselves():
    ops, eye = torch.ops.torchkeel, torch.eye(40)
    for bad_call, message in [
        (lambda: ops.linalg_eigh(eye, True), "take matrices up to 32 by 32, found 40"),
        (lambda: ops.linalg_eigh(eye[0], True), "at least 2 dimensions"),
        (lambda: ops.linalg_cholesky(eye[:3], 0), "square matrices"),
        (lambda: ops.linalg_cholesky(eye.half(), 0), "found float16"),
        (lambda: ops.linalg_solve(eye[:3, :3], eye[:2], 0), "B must have A's batch shape and rows"),
    ]:
        with pytest.raises(RuntimeError, match=message):
            bad_call()


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_eigh_names_the_item_that_is_not_finite(device, value):
    for n in [1, 3, 33, *largest(device)]:
        a = positive(4, 5, n=n, device=device, dtype=torch.float32)
        a[3, 2, -1, 0] = a[3, 4, 0, 0] = value
        for name in ("eigh", "eigvalsh"):
            message = rf"^linalg.{name}: \(Batch element 17\): .* holds NaN or infinity"
            with pytest.raises(LinAlgError, match=message):
                call(name, a)
        check_all(a[:3])


@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64], ids=str)
@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_what_is_not_finite_fails_alike_whoever_does_the_work(any_device, dtype, value):
    for n, place in itertools.product([3, 33, 70], [(2, 2), (2, 0)]):
        a = positive(3, n=n, device=any_device).to(dtype)
        a[0, 0, 1] = a[1][place] = value  # the first is never read
        for matrix, upper in [(a, False), (a.mT, True)]:
            assert linalg.cholesky_ex(matrix, upper=upper).info.tolist() == [0, 3, 0]
            with pytest.raises(LinAlgError, match=r"Batch element 1\).* order 3 "):
                linalg.cholesky(matrix, upper=upper)
            for name in ("eigh", "eigvalsh"):
                with pytest.raises(LinAlgError, match=rf"{name}: \(Batch element 1\).* NaN or inf"):
                    call(name, matrix, UPLO="LU"[upper])
            assert linalg.eigvalsh(matrix[0], "LU"[upper]).isfinite().all()


@pytest.mark.parametrize("value", [-1, 0, torch.nan, torch.inf])
def test_cholesky_names_the_item_and_spares_the_rest(device, value):
    for n in [3, *largest(device)]:
        a = positive(20, n=n, device=device, dtype=torch.float32)
        a[17, 2, 2] = value
        factor, info = linalg.cholesky_ex(a)
        assert info.tolist() == [0] * 17 + [3, 0, 0]
        assert linalg.cholesky_ex(a[17]).info == 3
        check_cholesky(a[info == 0], factor[info == 0])
        with pytest.raises(LinAlgError, match=r"^linalg.cholesky: \(Batch element 17\).* order 3 "):
            linalg.cholesky(a)
        with pytest.raises(LinAlgError, match=r"^linalg.cholesky_ex: The factorization could not"):
            linalg.cholesky_ex(a[17], check_errors=True)


def test_solve_names_the_item_and_spares_the_rest(device):
    for n in [3, *largest(device)]:
        a, b = torch.randn(20, n, n, device=device), torch.randn(20, n, 30, device=device)
        a[17, :, 1], a[18], a[19, 0, 0] = 0, 1, torch.nan
        x, info = linalg.solve_ex(a, b)
        assert info[:19].tolist() == [0] * 17 + [2, 2]
        assert linalg.solve_ex(a[17], b[17, :, :0]).info == 2
        assert x[19].isnan().any()
        check_solve(a[:17], b[:17], x[:17])
        with pytest.raises(LinAlgError, match=r"^linalg.solve: \(Batch element 17\).* singular"):
            linalg.solve(a, b)
        with pytest.raises(LinAlgError, match=r"^linalg.solve_ex: The solver failed"):
            linalg.solve_ex(a[17], b, check_errors=True)


def test_a_repeated_row_is_exactly_singular(device):
    a = torch.randn(200, 6, 6, device=device)
    a[:, 4] = a[:, 1]
    assert linalg.solve_ex(a, a).info.all()


def every_2_by_2(dtype):
    return torch.cartesian_prod(*[torch.arange(-9, 10)] * 4).view(-1, 2, 2).to(dtype)


def determinant(a):
    return a[:, 0, 0] * a[:, 1, 1] - a[:, 0, 1] * a[:, 1, 0]


@each_dtype
def test_solve_fails_on_exactly_the_singular_2_by_2_integer_matrices(device, dtype):
    a = every_2_by_2(dtype).to(device)
    a = a[determinant(a).abs() <= 1]
    assert torch.equal(linalg.solve_ex(a, a).info != 0, determinant(a) == 0)
    with pytest.raises(LinAlgError, match="singular"):
        linalg.solve(a.new_tensor([[1, 1], [3, 3]]), a.new_tensor([1, 0]))


@each_dtype
def test_cholesky_fails_on_exactly_the_2_by_2_integer_matrices_that_are_not_positive(device, dtype):
    entries = torch.cartesian_prod(*[torch.arange(1, 40)] * 3)
    a = entries[:, [0, 1, 1, 2]].view(-1, 2, 2).to(device, dtype)
    a = a[determinant(a).abs() <= 1]
    assert torch.equal(linalg.cholesky_ex(a).info, 2 * (determinant(a) <= 0).int())


@each_dtype
def test_a_column_that_is_the_sum_of_two_others_is_found_at_any_scale(device, dtype):
    for n in [3, 4, 9, 32, *([64] if is_gpu(device) else [])]:
        a = torch.randint(-9, 10, (40, n, n)) + 50 * torch.eye(n)[torch.randperm(n)]
        a[::2, :, -1] = a[::2, :, 0] + a[::2, :, 1]
        a = (a * 2.0 ** torch.randint(-40, 40, (40, 1, n))).to(device, dtype)
        assert linalg.solve_ex(a, a.new_ones(40, n, 50)).info.tolist() == [n, 0] * 20


@each_dtype
def test_a_matrix_that_is_only_nearly_singular_is_solved(device, dtype):
    eps = torch.finfo(dtype).eps
    a = torch.tensor([[[1, 1], [1, 1 + eps]], [[1, 1], [2**-40, 2**-71]]], dtype=dtype).to(device)
    assert linalg.solve(a, a[..., 0]).tolist() == [[1, 0]] * 2
    assert linalg.cholesky(a[0])[1, 1] > 0
    swapped = torch.block_diag(a.new_ones(1, 1), a[0]).flip(0)
    assert linalg.solve(swapped, swapped[:, 0]).tolist() == [1, 0, 0]


@each_dtype
def test_a_rounded_multiple_of_a_row_is_singular_on_the_cpu_as_in_lapack(device, dtype):
    if is_gpu(device):
        pytest.skip("there torch fuses the product too")
    a = torch.randn(1000, 2, 2, dtype=dtype)
    a[:, 1, 0] = a[:, 0, 0] * torch.rand(1000)
    a[:, 1, 1] = a[:, 1, 0] / a[:, 0, 0] * a[:, 0, 1]
    assert linalg.solve_ex(a, a).info.all()


@each_name
def test_an_impossible_size_is_out_of_memory_and_the_next_call_works(any_device, name):
    a = positive(n=8, device=any_device)
    with pytest.raises(torch.OutOfMemoryError, match="could not allocate"):
        call(name, a.expand(2**46, 8, 8))
    check_all(a)


@each_name
def test_out(any_device, name):
    a = positive(3, n=4, device=any_device)
    expected = call(name, a)
    single = isinstance(expected, torch.Tensor)
    targets = [tensor.new_empty(0) for tensor in ([expected] if single else expected)]
    out = targets[0] if single else targets
    found = call(name, a, out=out)
    assert type(found) is type(expected)
    assert (found if single else found[0]) is targets[0]
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    with pytest.raises(RuntimeError, match=r"out must be torch\.float32"):
        call(name, a.float(), out=out)
    with pytest.raises(RuntimeError, match="don't support automatic differentiation"):
        call(name, a.requires_grad_(), out=out)


def test_out_may_overlap_the_input_but_not_itself(any_device):
    a = positive(3, n=4, device=any_device)
    for name in ("cholesky", "solve"):
        both = a.clone()
        assert torch.equal(call(name, both, out=both), call(name, a))
    packed = a.new_empty(3, 4, 5)
    packed[..., 1:] = a
    found = linalg.eigh(packed[..., 1:], out=(packed[..., 0], packed[..., 1:]))
    torch.testing.assert_close(found, linalg.eigh(a), rtol=0, atol=0)
    with pytest.raises(RuntimeError, match="the tensors of out overlap"):
        linalg.eigh(a, out=(packed[..., 1], packed[..., 1:]))
