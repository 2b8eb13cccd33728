"""Groups of a few rows, as in decoding. The CPU has a kernel for each layout of their weights."""

import pytest
import torch

from grouped_cases import MM
from tensors import DTYPES, LAYOUTS, dtype_id

each_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=dtype_id)
each_layout = pytest.mark.parametrize("layout", ["contiguous", "transposed"])


@each_dtype
@each_layout
@pytest.mark.parametrize(("k", "n"), [(2053, 75), (70, 1100), (600, 3)])
def test_each_number_of_rows(cpu, dtype, layout, k, n):
    x, w, offs = MM.inputs(range(18), cpu, dtype, k=k, n=n)
    w = LAYOUTS[layout](w)
    MM.check(x, w, offs)
    MM.check_exactly(x, w, offs)


@each_dtype
@each_layout
def test_what_lies_past_a_row_is_not_read(cpu, dtype, layout):
    x, w, offs = MM.inputs([1, 3, 7], cpu, dtype, k=300, n=50)
    w = LAYOUTS[layout](w)
    x[:, 291:] = w[:, 291:] = w[..., 45:] = torch.nan
    MM.check(x[:, :291], w[:, :291, :45], offs)


@each_layout
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=dtype_id)
def test_a_sum_of_a_million_terms(cpu, dtype, layout):
    x, w, offs = MM.inputs([3], cpu, dtype, k=2**20, n=6)
    x, w = x.abs() / 8, LAYOUTS[layout](w.abs() / 8)
    MM.check(x, w, offs)


@each_layout
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=dtype_id)
@pytest.mark.parametrize("sizes", [[2, 13], [98], [195], [300]], ids=str)
def test_threads_that_cut_other_blocks_change_no_bit(cpu, dtype, layout, sizes):
    x, w, offs = MM.inputs(sizes, cpu, dtype, k=1100, n=1300)
    w, results = LAYOUTS[layout](w), []
    for threads in 1, 16:
        torch.set_num_threads(threads)
        results.append(MM(x, w, offs))
    assert torch.equal(*results)
