"""Programs that torch.export saved under a release hold its operators' names and arguments.

To add a release's, install it and run this file.
"""

from pathlib import Path

import pytest
import torch

import torchkeel
from torchkeel import linalg
from torchkeel.flash_attn import flash_attn_func, flash_attn_varlen_func, flash_attn_with_kvcache

STORED = Path(__file__).with_name("stored")


class EveryOperator(torch.nn.Module):
    def forward(self, x, caches, offs):
        q, rows, starts = x[None], x.flatten(1), torch.cat([offs[:1] * 0, offs])
        k_cache, v_cache = caches.unbind()
        new, angles, table = q[:, :1].detach(), caches[0, 0, :, 0, :2] * 1, starts[None, :1]
        positive = x @ x.mT + torch.eye(2)
        trained = (
            flash_attn_func(q, q, q, causal=True, softcap=9.0, return_attn_probs=True)[1],
            flash_attn_func(q, q, q, dropout_p=0.5, alibi_slopes=angles[0]),
            flash_attn_varlen_func(x, x, x, starts, starts, 6, 6, window_size=(2, 1)),
            torchkeel.grouped_mm(rows, x.view(2, 8, 3), offs=offs),
            torchkeel.grouped_bmm(x, x.view(2, 2, 3, 4), offs=offs),
            torchkeel.grouped_outer(x, x, offs=offs),
            linalg.eigvalsh(positive),
            linalg.cholesky(positive),
            linalg.cholesky_ex(positive)[0],
            linalg.solve(positive, x),
            linalg.solve_ex(positive, x)[0],
        )
        served = (
            flash_attn_with_kvcache(new, k_cache, v_cache, new, new, angles, angles, offs[:1]),
            flash_attn_with_kvcache(new, k_cache, v_cache, block_table=table),
        )
        return trained, served


def inputs():
    torch.manual_seed(0)
    return (
        torch.randn(6, 2, 4, requires_grad=True),
        torch.randn(2, 1, 8, 2, 4),
        torch.tensor([2, 6]),
    )


def results(module):
    x, caches, offs = inputs()
    trained, served = module(x, caches, offs)
    loss = sum(result.sin().sum() for result in trained)
    return trained, served, caches, torch.autograd.grad(loss, x)


@pytest.mark.parametrize("version", ["0.1.0"])
def test_a_saved_program_gives_the_same_values_and_gradients(version):
    program = torch.export.load(STORED / f"{version}.pt2")
    called = {
        str(node.target) for part in program.graph_module.modules() for node in part.graph.nodes
    }
    assert {f"torchkeel.attention_{n}.default" for n in ("forward", "decode", "append")} <= called
    torch.testing.assert_close(results(program.module()), results(EveryOperator()))


if __name__ == "__main__":
    exported = torch.export.export(EveryOperator(), inputs())
    exported.example_inputs = None
    for module in exported.graph_module.modules():
        for node in module.graph.nodes:
            node.meta.pop("stack_trace", None)  # which names this machine's folders
    torch.export.save(exported, STORED / f"{torchkeel.__version__}.pt2")
