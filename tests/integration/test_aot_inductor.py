"""A model that AOTInductor has compiled runs in any process that has imported torchkeel."""

import pytest
import torch

import torchkeel
from processes import output_of
from torchkeel.flash_attn import flash_attn_func, flash_attn_with_kvcache

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"

SERVE = """
    import os, torch, torchkeel
    os.chdir(os.environ["FOLDER"])
    model, calls = torch._inductor.aoti_load_package("model.pt2"), torch.load("calls.pt")
    torch.save([(model(*inputs), inputs) for inputs in calls], "results.pt")
"""


class Layer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.experts = torch.nn.Parameter(torch.randn(2, 4, 48) / 2)

    def forward(self, x, offs, k_cache, v_cache, lengths):
        q, k, v = torchkeel.grouped_mm(x, self.experts, offs=offs).view(1, -1, 3, 2, 8).unbind(2)
        new_q, new_k, new_v = (t[:, -1:] for t in (q, k, v))
        decoded = flash_attn_with_kvcache(
            new_q, k_cache, v_cache, new_k, new_v, cache_seqlens=lengths
        )
        return flash_attn_func(q, k, v, causal=True), decoded


def inputs(rows, cached):
    offs, lengths = torch.tensor([cached, rows]), torch.tensor([cached])
    caches = (torch.randn(1, 6, 2, 8) for _ in "kv")
    return tuple(t.to(DEVICE) for t in (torch.randn(rows, 4), offs, *caches, lengths))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*LeafSpec:FutureWarning")  # from within torch
@pytest.mark.filterwarnings("ignore:TensorFloat32")
@torch.no_grad()
def test_a_package_gives_eagers_results_and_appends_to_the_callers_cache(tmp_path):
    torch.manual_seed(0)
    layer = Layer().to(DEVICE)
    shapes = {0: torch.export.Dim("rows", min=3)}, None, None, None, None
    program = torch.export.export(layer, inputs(9, 4), dynamic_shapes=shapes)
    torch._inductor.aoti_compile_and_package(program, package_path=str(tmp_path / "model.pt2"))

    calls = [inputs(9, 2), inputs(14, 5)]
    torch.save(calls, tmp_path / "calls.pt")
    output_of(SERVE, FOLDER=str(tmp_path))
    expected = [(layer(*call), call) for call in calls]
    torch.testing.assert_close(torch.load(tmp_path / "results.pt"), expected)
