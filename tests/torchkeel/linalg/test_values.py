"""What the linear algebra ops compute, on each path of each device."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from backends import backend_of, is_gpu
from linalg_cases import (
    check_all,
    check_cholesky,
    check_eigenvalues,
    check_eigh,
    check_solve,
    each_dtype,
    each_use,
    largest,
    orders,
    positive,
    with_spectrum,
)
from tensors import LAYOUTS, poison
from torchkeel import linalg
from torchkeel._ops.linalg import subnormal


@each_dtype
def test_random_matrices(device, dtype):
    for n in orders(device):
        general = torch.randn(37, n, n, dtype=dtype, device=device)
        b = torch.randn(37, n, 3, dtype=dtype, device=device)
        symmetric, definite = general + general.mT, positive(37, n=n, device=device, dtype=dtype)
        poison(general)
        check_eigh(symmetric, *linalg.eigh(symmetric))
        check_eigenvalues(symmetric, linalg.eigvalsh(symmetric))
        poison(general)
        check_cholesky(definite, linalg.cholesky(definite))
        poison(b)
        check_solve(general, b, linalg.solve(general, b))
        check_all(definite[0])


def residuals(module, general, definite, b):
    """The norm, over the batch, of what each of the ops' defining equations misses by."""
    symmetric = general + general.mT
    results = *module.eigh(symmetric), module.cholesky(definite), module.solve(general, b)
    general, symmetric, definite, b, values, vectors, factor, x = (
        tensor.double() for tensor in (general, symmetric, definite, b, *results)
    )
    misses = {
        "eigenpairs": symmetric @ vectors - vectors * values.unsqueeze(-2),
        "orthogonality": vectors.mT @ vectors - torch.eye(b.shape[-2], device=b.device),
        "cholesky": factor @ factor.mT - definite,
        "solve": (general @ x - b) / x.norm(dim=-2, keepdim=True),
    }
    return {name: float(miss.norm()) for name, miss in misses.items()}


@each_dtype
def test_the_errors_are_those_of_torch(device, dtype):
    for n in orders(device)[1:]:
        general, b = (torch.randn(37, n, k, dtype=dtype) for k in (n, 3))
        inputs = general, positive(37, n=n, dtype=dtype), b
        torchs = residuals(torch.linalg, *inputs)
        for name, ours in residuals(linalg, *(tensor.to(device) for tensor in inputs)).items():
            assert ours <= 3 * torchs[name], (name, n)


@each_dtype
def test_a_subnormal_pivot(any_device, dtype):
    small = torch.finfo(dtype).tiny / 128
    for n, batch in [(4, 3), (96, 1), (96, 3)]:
        a = torch.eye(n, dtype=dtype, device=any_device).repeat(batch, 1, 1)
        a[-1, 2, 2] = small
        expected = torch.randint(-9, 10, (batch, n, 40), dtype=dtype, device=any_device)
        x, info = linalg.solve_ex(a, a.diagonal(0, 1, 2).unsqueeze(-1) * expected)
        assert not info.any()
        assert torch.equal(x, expected)
        check_cholesky(a, linalg.cholesky(a))


@each_dtype
@pytest.mark.parametrize("sides", [(40,), (3, 40), (40, 2), (3, 40, 2), (2, 1, 40, 2)], ids=str)
def test_scaling_for_a_lapack_without_subnormal_pivots(monkeypatch, dtype, sides):
    monkeypatch.setattr(subnormal, "_TAKES_ANY_PIVOT", False)
    limits = torch.finfo(dtype)
    a = torch.eye(40, dtype=dtype).repeat(3, 1, 1)
    a[1:, 2, 2], a[2, 3, 3] = limits.tiny / 128, limits.max / 2
    b = torch.randint(-9, 10, sides, dtype=dtype) * limits.tiny
    scaled = subnormal.for_solve(a, b)[0]
    assert scaled[1, 2, 2] >= limits.tiny
    assert scaled[::2].equal(a[::2])
    assert subnormal.for_solve(a, b + limits.max / 2)[0].equal(a)

    a[2] = a[0]
    diagonal = a.diagonal(0, 1, 2)
    expected = b / (diagonal if sides[-1] == 40 else diagonal.unsqueeze(-1))
    torch.compiler.reset()
    for solve in (linalg.solve, torch.compile(linalg.solve, fullgraph=True, backend="eager")):
        assert solve(a, b).equal(expected)


def hard_spectra(n, dtype):
    limits, ramp = torch.finfo(dtype), torch.linspace(0, 1, n, dtype=torch.float64)
    noise = torch.randn(n, n, dtype=torch.float64)
    noise, neighbours = noise + noise.T, torch.ones(n - 1).diag(1) + torch.ones(n - 1).diag(-1)
    graded = [noise * grade * grade[:, None] for grade in (1e-4**ramp, limits.tiny ** (ramp / 2))]
    return [
        noise * 0,
        torch.eye(n),
        torch.ones(n, n),
        torch.eye(n).flip(0),
        ramp.flip(0).diag(),
        neighbours,
        neighbours + (ramp - 0.5).abs().diag() * n,  # Wilkinson's, whose values come in close pairs
        neighbours * limits.eps + torch.eye(n),
        neighbours * limits.tiny**0.5 + (ramp == 0).diag(),
        with_spectrum(torch.ones(n)),
        with_spectrum((ramp * 2).round() - 1),
        with_spectrum(1 + ramp * 10 * limits.eps),
        with_spectrum(limits.eps**ramp),
        *graded,
        *(matrix.flip(0, 1) for matrix in graded),
        *(matrix.roll((n // 2, n // 2), (0, 1)) for matrix in graded),
        noise * (limits.max / 8 / n),
        noise * (limits.tiny * 8),
    ]


@each_dtype
def test_repeated_eigenvalues_and_extreme_scales(device, dtype):
    for n in [2, 3, 4, 11, *largest(device), *([128, 300] if is_gpu(device) else [])]:
        a = torch.stack([matrix.to(device, dtype) for matrix in hard_spectra(n, dtype)])
        check_eigh(a, *linalg.eigh(a))
        check_eigenvalues(a, linalg.eigvalsh(a))


@pytest.mark.large(unless=lambda kind, **_: kind == "sparse")
@each_dtype
@pytest.mark.parametrize("kind", ["sparse", "graded", "shuffled", "constant"])
def test_random_matrices_that_invite_underflow(device, dtype, kind):
    sizes = [(3, 1000), (4, 1000), (6, 1000), (20, 100)]
    for n, batch in sizes + (
        [(64, 200), (65, 200), (128, 200), (200, 100)] if is_gpu(device) else []
    ):
        with torch.device(device):
            share = torch.rand(batch, 1, 1, dtype=torch.float64)
            span, noise = torch.finfo(dtype).tiny ** share, torch.randn(batch, n, n)
            if kind == "sparse":
                kept = torch.rand(batch, n, n) < torch.rand(batch, 1, 1) ** 3 + 1 / n
                a = noise * span ** (torch.rand(batch, n, n) - 0.4) * kept
            elif kind == "constant":
                a = share.expand(batch, n, n)
            else:
                depth = torch.linspace(0, 1, n) if kind == "graded" else torch.rand(batch, 1, n)
                grade = span ** (depth / 2)
                a = noise * grade * grade.mT
        a = (a.tril() + a.tril(-1).mT).to(dtype)
        check_eigh(a, *linalg.eigh(a))


def test_a_small_block_beside_a_large_one_keeps_its_digits(device):
    small, large = positive(n=4, dtype=torch.float32), positive(n=3, dtype=torch.float32)
    values = linalg.eigvalsh(torch.block_diag(large * 1e10, small * 1e-8).to(device))
    torch.testing.assert_close(values[:4].cpu() * 1e8, torch.linalg.eigvalsh(small))


@each_dtype
def test_badly_scaled_factors_and_systems(device, dtype):
    for n in [5, *largest(device)]:
        scale = 10 ** torch.empty(9, n, 1, dtype=dtype, device=device).uniform_(-8, 8)
        a = positive(9, n=n, device=device, dtype=dtype) * (scale * scale.mT)
        check_cholesky(a, linalg.cholesky(a))
        a, b = a.flip(-1), torch.randn_like(scale)
        check_solve(a, b, linalg.solve(a, b))


def test_a_permutation_is_solved_exactly(device):
    for n in orders(device):
        a = torch.stack([torch.eye(n)[torch.randperm(n)] for _ in range(20)]).to(device)
        assert torch.equal(linalg.solve(a, torch.eye(n, device=device)[None]), a.mT)


@pytest.mark.parametrize("sides", [24, 25, 32, 33, 1001])
def test_many_right_sides(device, sides):
    for n in [3, *largest(device)]:
        a, b = (torch.randn(3, n, k, dtype=torch.float64, device=device) for k in (n, sides))
        poison(b)
        check_solve(a, b, linalg.solve(a, b))


@each_dtype
def test_several_panels_and_more_items_than_blocks(any_device, dtype):
    if not is_gpu(any_device):
        pytest.skip("these orders go to torch")
    check_all(positive(600 if any_device != "cpu" else 70, n=66, device=any_device, dtype=dtype))
    a, b = (torch.randn(3, 333, k, dtype=dtype, device=any_device) for k in (333, 70))
    check_solve(a, b, linalg.solve(a, b))
    a[1, :, 200] = 0
    assert linalg.solve_ex(a, b).info.tolist() == [0, 201, 0]
    a = positive(3, n=333, device=any_device, dtype=dtype)
    a[1, 200, 200] = a[1, 300, 300] = -1
    assert linalg.cholesky_ex(a).info.tolist() == [0, 201, 0]


def test_only_the_named_triangle_is_read(device):
    for n in [4, *largest(device)]:
        a = positive(5, n=n, device=device)
        lower = a + torch.full_like(a, torch.nan).triu(1)
        for matrix, uplo in [(lower, "L"), (lower.mT.contiguous(), "U"), (lower.mT, "u")]:
            check_eigh(a, *linalg.eigh(matrix, uplo))
            check_eigenvalues(a, linalg.eigvalsh(matrix, UPLO=uplo))
        check_cholesky(a, linalg.cholesky(lower))
        check_cholesky(a, linalg.cholesky(lower.mT.contiguous(), upper=True).mT)


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_views_give_the_bits_of_fresh_copies(any_device, layout):
    for n in [5, *largest(any_device)]:
        a = positive(3, 2, n=n, device=any_device, dtype=torch.float32)
        b = torch.randn(3, 2, n, 3, device=any_device)
        views = layout(a), layout(b)
        found, expected = (
            (*linalg.eigh(a), linalg.cholesky(a), linalg.solve(a, b)) for a, b in (views, (a, b))
        )
        torch.testing.assert_close(found, expected, rtol=0, atol=0)
        torch.testing.assert_close(views, (a, b), rtol=0, atol=0)
        check_all(a[0, 0].expand(4, n, n))


@each_use
def test_an_item_does_not_depend_on_its_neighbours(device, use):
    a = positive(300, n=9, device=device, dtype=torch.float32)
    others = torch.cat([a[:1], positive(298, n=9, device=device, dtype=torch.float32), a[-1:]])
    assert torch.equal(use(linalg, a)[-1], use(linalg, others)[-1])


batches = st.lists(st.sampled_from([0, 1, 1, 2, 3, 3]), max_size=3)


@given(batch=batches, data=st.data(), n=st.integers(0, 3), sides=st.integers(0, 3))
def test_shapes_and_broadcasting_are_torchs(any_device, batch, data, n, sides):
    def part():
        kept = batch[data.draw(st.integers(0, len(batch))) :]
        return [size if data.draw(st.booleans()) else 1 for size in kept]

    a = positive(*part(), n=n, device=any_device)
    calls = [(name, [a], {}) for name in ("eigvalsh", "cholesky_ex")]
    for shape, left in [
        ([*part(), n, sides], True),
        ([*part(), sides, n], False),
        ([n], True),
        (a.shape[:-1], True),
    ]:
        b = torch.randn(shape, dtype=a.dtype, device=any_device)
        if left or b.shape != a.shape[:-1]:
            calls.append(("solve_ex", [a.flip(-1), b], {"left": left}))
    for name, inputs, options in calls:
        expected = getattr(torch.linalg, name)(*(t.cpu() for t in inputs), **options)
        found = getattr(linalg, name)(*inputs, **options)
        assert type(found) is type(expected)
        torch.testing.assert_close(found, expected, check_device=False)
    assert [t.shape for t in linalg.eigh(a)] == [a.shape[:-1], a.shape]


@each_use
def test_complex_input_goes_to_torch(any_device, use):
    a = positive(3, n=4, device=any_device).to(torch.complex128)
    assert torch.equal(use(linalg, a), use(torch.linalg, a))


@pytest.mark.parametrize("rank", [8, 9, 12])
def test_a_batch_of_many_dimensions(any_device, rank):
    check_all(positive(*[2] * (rank - 2), n=3, device=any_device))


def test_a_batch_past_the_grid_limit(any_device):
    a = torch.randn(70_000, 2, 2, device=any_device)
    check_all(a @ a.mT + torch.eye(2, device=any_device))


def test_offsets_past_32_bits(any_device):
    # Pages that are never touched take no memory on the CPU.
    storage = torch.empty(2**31 + 9, device=any_device)
    a = storage.as_strided((3, 3, 3), (2**30, 3, 1))
    check_all(a.copy_(positive(3, n=3)))


@each_dtype
def test_a_dirty_workspace(any_device, dtype):
    for n in [*largest(any_device), *([200, 520] if is_gpu(any_device) else [])]:
        a = positive(3, n=n, device=any_device, dtype=dtype)
        for size in (2**14, 2**18, 2**22):
            poison(a.new_empty(size), copies=6)
            check_all(a)
            check_all(a[0])


def test_a_batch_that_cusolver_gets_in_pieces(any_device):
    if backend_of(any_device) != "cuda":
        pytest.skip("cuSOLVER serves only CUDA")
    a = torch.randn(2**14 + 3, 65, 65, device=any_device)
    a = a @ a.mT + torch.eye(65, device=any_device)
    check_all(a)
    a[-2] = 0
    for info in (linalg.cholesky_ex(a).info, linalg.solve_ex(a, a[..., 0]).info):
        assert info.nonzero().tolist() == [[len(a) - 2]]
