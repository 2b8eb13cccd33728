"""Grouped products and linear algebra in the emulator, on inputs small enough for it."""

import emulated_gpu  # noqa: F401
import pytest
import torch

from grouped_cases import MM, OUTER
from torchkeel import linalg


@pytest.mark.parametrize(("path", "terms"), [("ck", 16392), ("portable", 4104)])
@pytest.mark.parametrize("form", [MM, OUTER], ids=str)
def test_every_term_of_a_sum_in_several_runs_counts_once(form, path, terms, monkeypatch):
    monkeypatch.setenv("TORCHKEEL_ROCM", path)
    form.check_exactly(*form.long_sum(terms, "cpu", torch.bfloat16))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_an_exactly_singular_matrix_fails(dtype):
    eps = torch.finfo(dtype).eps
    a = torch.tensor([[[1, 1], [3, 3]], [[1, 1], [1, 1 + eps]], [[2, 2], [2, 2]]], dtype=dtype)
    assert linalg.solve_ex(a, a).info.tolist() == [2, 0, 2]
    assert linalg.cholesky_ex(a[1:]).info.tolist() == [0, 2]
