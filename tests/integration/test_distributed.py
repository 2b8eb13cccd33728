"""Data-parallel training in two processes."""

import pytest
import torch

import torchkeel
from ranks import on_each_rank
from torchkeel.flash_attn import flash_attn_func

pytestmark = pytest.mark.lengthy


class Layer(torch.nn.Module):
    """Every family of ops, each with weights of its own. Some experts get no token."""

    def __init__(self):
        super().__init__()
        shapes = {"qkv": (8, 32), "experts": (5, 16, 16), "blocks": (5, 4, 4, 4), "metric": (4, 4)}
        for name, shape in shapes.items():
            setattr(self, name, torch.nn.Parameter(torch.randn(shape, dtype=torch.float64) / 3))

    def forward(self, tokens, routes):
        q, k, v = (tokens @ self.qkv).unflatten(-1, (8, 4)).split([4, 2, 2], 2)
        expert, order = routes.flatten().sort()
        offs = torch.bincount(expert, minlength=5).cumsum(0)
        rows = flash_attn_func(q, k, v, causal=True).reshape(-1, 16)[order]
        rows = torchkeel.grouped_mm(rows, self.experts, offs=offs).view(-1, 4, 4)
        rows = torchkeel.grouped_bmm(rows.tanh(), self.blocks, offs=offs)
        gram = rows @ rows.mT + self.metric @ self.metric.T + torch.eye(4)
        values = torchkeel.linalg.eigvalsh(gram)
        factor, solution = torchkeel.linalg.cholesky(gram), torchkeel.linalg.solve(gram, rows)
        return values.log().mean() + factor.mean() + solution.square().mean()


def gradients(wrap, share):
    """Of two steps, since DistributedDataParallel arranges its buckets anew after the first."""
    torch.manual_seed(0)
    layer, steps = Layer(), []
    model, optimizer = wrap(layer), torch.optim.SGD(layer.parameters(), lr=0.1)
    for _ in range(2):
        tokens = torch.randn(4, 7, 8, dtype=torch.float64)
        routes = torch.randint(3, (4, 7)) + torch.tensor([[0], [0], [1], [1]])
        optimizer.zero_grad()
        model(tokens[share], routes[share]).backward()
        steps.append({name: weight.grad.clone() for name, weight in layer.named_parameters()})
        optimizer.step()
    return steps


def of_a_share(rank):
    return gradients(torch.nn.parallel.DistributedDataParallel, slice(2 * rank, 2 * rank + 2))


def test_two_processes_find_the_gradients_of_one():
    expected = gradients(lambda layer: layer, slice(None))
    assert all(grad.abs().max() > 1e-3 for grad in expected[-1].values())
    torch.testing.assert_close(on_each_rank(of_a_share), [expected] * 2, rtol=1e-10, atol=1e-12)
