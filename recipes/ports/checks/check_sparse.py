"""Compares torch-sparse with dense matrices."""

import pytest
import torch
from torch.testing import assert_close
from torch_sparse import SparseTensor


@pytest.fixture
def dense(device):
    return torch.randn(9, 7, dtype=torch.double, device=device).relu()


def test_products_and_their_gradients(dense):
    other = torch.randn_like(dense[:7, :3], requires_grad=True)
    results = SparseTensor.from_dense(dense) @ other, dense @ other
    assert_close(*results)
    assert_close(*(torch.autograd.grad(result.square().sum(), other) for result in results))


def test_changes_of_layout(dense):
    sparse = SparseTensor.from_dense(dense)
    assert_close(sparse.t().to_dense(), dense.t())
    assert_close(sparse[2:5].to_dense(), dense[2:5])
    assert_close(sparse.sum(1), dense.sum(1))
    assert_close(sparse.fill_diag(3).to_dense(), dense.clone().fill_diagonal_(3))


def test_sampling_a_graph_of_several_kinds():
    """Its operator takes dictionaries and tuples."""
    edges = {"a__to__a": torch.tensor([0, 1, 2, 3])}, {"a__to__a": torch.tensor([1, 2, 0])}
    start, counts = {"a": torch.tensor([0])}, {"a__to__a": [-1, -1]}
    sample = torch.ops.torch_sparse.hetero_neighbor_sample
    nodes, *_ = sample(["a"], [("a", "to", "a")], *edges, start, counts, 2, False, True)
    assert nodes["a"].tolist() == [0, 1, 2]
