"""DTensors, FSDP2 and tensor parallelism in two processes."""

import copy
from functools import partial

import pytest
import torch
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard, distribute_tensor, init_device_mesh, parallel
from torch.testing import assert_close

import torchkeel
from ranks import RANKS, on_each_rank

pytestmark = pytest.mark.lengthy


def of_dtensors(mesh):
    shapes = {
        "q": (2, 5, 4, 8),
        "k": (2, 6, 2, 8),
        "v": (2, 6, 2, 4),
        "bias": (1, 4, 5, 6),
        "sinks": (4,),
    }
    whole = {n: torch.randn(s, dtype=torch.float64, requires_grad=True) for n, s in shapes.items()}
    call = partial(
        torchkeel.attention, causal=True, mask=torch.rand(2, 1, 5, 6) > 0.3, return_lse=True
    )
    expected = call(**whole)
    gradients = torch.autograd.grad(expected[0].square().sum(), [*whole.values()])
    # A cut through the tokens is undone; one through the batch or the heads is kept.
    for given, kept in (Shard(0), Shard(0)), (Shard(2), Shard(2)), (Shard(1), Replicate()):
        spread = {
            name: distribute_tensor(
                t.detach(), mesh, [given if name in "qkv" else Replicate()]
            ).requires_grad_()
            for name, t in whole.items()
        }
        found = call(**spread)
        assert found[0].placements == (kept,)
        assert_close([t.full_tensor() for t in found], expected)
        ours = torch.autograd.grad(found[0].full_tensor().square().sum(), [*spread.values()])
        assert_close([t.full_tensor() for t in ours], gradients)
    with pytest.raises(torchkeel.UnsupportedError, match="no dropout"):
        call(**spread, dropout=0.5)


class Layer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.v, self.out = (torch.nn.Linear(16, 16).double() for _ in range(4))

    def forward(self, x):
        heads = (f(x).unflatten(-1, (-1, 4)).transpose(1, 2) for f in (self.q, self.k, self.v))
        out = torchkeel.scaled_dot_product_attention(*heads, is_causal=True)
        return self.out(out.transpose(1, 2).flatten(2)).square().mean()


def of_models(mesh):
    alone, x = Layer(), torch.randn(2, 5, 16, dtype=torch.float64)
    models = [copy.deepcopy(alone) for _ in range(3)]
    alone(x).backward()
    fully_shard(models[0], mesh=mesh)(x[mesh.get_rank()][None]).backward()
    for model, is_local in zip(models[1:], (True, False), strict=True):
        plan = {name: parallel.ColwiseParallel(use_local_output=is_local) for name in "qkv"}
        parallel.parallelize_module(model, mesh, {**plan, "out": parallel.RowwiseParallel()})(
            x
        ).backward()
    for model in models:
        assert_close(
            [p.grad.full_tensor() for p in model.parameters()], [p.grad for p in alone.parameters()]
        )


def checks(rank):
    torch.manual_seed(0)
    for check in of_dtensors, of_models:
        check(init_device_mesh("cpu", (len(RANKS),)))
    return rank


def test_two_processes_give_what_one_does():
    assert on_each_rank(checks) == [*RANKS]
