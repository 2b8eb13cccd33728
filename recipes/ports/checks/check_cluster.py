"""Compares torch-cluster with what all distances and edges give."""

import pytest
import torch
import torch_cluster


@pytest.fixture(params=[torch.float, torch.double], ids=str)
def points(device, request):
    x, y = (torch.rand(n, 3, device=device, dtype=request.param) for n in (60, 20))
    return x, y, *(torch.arange(2, device=device).repeat_interleave(len(p) // 2) for p in (x, y))


def distances(x, y, of_x, of_y):
    every = torch.cdist(y, x, compute_mode="donot_use_mm_for_euclid_dist")
    return every.masked_fill(of_y[:, None] != of_x, torch.inf)


def pairs(edges):
    return sorted(map(tuple, edges.t().tolist()))


def test_knn(points):
    nearest = distances(*points).topk(4, largest=False).indices
    expected = sorted((i, j) for i, row in enumerate(nearest.tolist()) for j in row)
    assert pairs(torch_cluster.knn(*points[:2], 4, *points[2:])) == expected


def test_radius(points):
    found = torch_cluster.radius(*points[:2], 0.3, *points[2:], max_num_neighbors=60)
    assert pairs(found) == pairs((distances(*points) < 0.3).nonzero().t())


def test_nearest(points):
    assert torch.equal(torch_cluster.nearest(*points), distances(*points).argmin(0))


def test_farthest_points(points):
    x, chosen = points[0], [0]
    while len(chosen) < 15:
        chosen.append(int(torch.cdist(x, x[chosen]).amin(1).argmax()))
    assert torch_cluster.fps(x, ratio=0.25, random_start=False).tolist() == chosen


def test_grid(points):
    x = points[0]
    found = torch_cluster.grid_cluster(
        x, x.new_full((3,), 0.25), x.new_zeros(3), x.new_full((3,), 0.99)
    )
    assert torch.equal(found, ((x * 4).long() * found.new_tensor([1, 4, 16])).sum(1))


def ring(device):
    nodes = torch.arange(10, device=device)
    return nodes.repeat_interleave(2), torch.stack([nodes - 1, nodes + 1], 1).flatten() % 10


@pytest.mark.parametrize("p", [1, 0.5])
def test_walks_follow_edges(device, p, request):
    if device == "cuda" and p != 1:
        why = "after it rejects a node, its kernel draws from that node's edges, in any build"
        request.applymarker(pytest.mark.xfail(reason=why))
    walks = torch_cluster.random_walk(*ring(device), torch.arange(10, device=device), 20, p=p)
    assert walks[:, 0].tolist() == [*range(10)]
    assert {*(walks.diff() % 10).flatten().tolist()} == {1, 9}


def test_graclus_pairs_neighbours(device):
    clusters = torch_cluster.graclus_cluster(*ring(device))
    members = [(clusters == one).nonzero().flatten().tolist() for one in clusters.unique()]
    assert all(len(m) == 1 or (len(m) == 2 and m[1] - m[0] in (1, 9)) for m in members)
    assert 4 <= sum(len(m) == 2 for m in members) <= 5


def test_sampling():
    edges = torch_cluster.neighbor_sampler(torch.tensor([0, 1]), torch.tensor([0, 5, 10]), size=3)
    assert (len(edges.unique()), int((edges < 5).sum()), int((edges < 10).sum())) == (6, 3, 6)
