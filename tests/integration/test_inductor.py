"""The operators inside code that inductor generates, which needs a C++ compiler or Triton."""

import pytest
import torch

import torchkeel
from torchkeel.flash_attn import flash_attn_func, flash_attn_with_kvcache


@pytest.mark.filterwarnings("ignore:TensorFloat32")
def test_a_layer_trains_and_decodes_as_in_eager():
    device = "cuda" if torch.cuda.is_available() else "cpu"

    def layer(x, weights, offs, cache):
        q, k, v = torchkeel.grouped_mm(x * 2, weights, offs=offs).view(1, -1, 3, 2, 8).unbind(2)
        new = [t[:, -1:].detach() for t in (q, k, v)]
        decoded = flash_attn_with_kvcache(new[0], *cache, *new[1:], cache_seqlens=offs[:1])
        return flash_attn_func(q, k, v, causal=True).transpose(1, 2) + 1, decoded

    def results(function):
        torch.manual_seed(0)
        x, weights = torch.randn(9, 4, device=device), torch.randn(2, 4, 48, device=device) / 4
        cache = [torch.randn(1, 6, 2, 8, device=device) for _ in "kv"]
        out, decoded = function(
            x, weights.requires_grad_(), torch.tensor([4, 9], device=device), cache
        )
        return out, decoded, cache, torch.autograd.grad(out.square().sum(), weights)

    torch.testing.assert_close(results(torch.compile(layer, fullgraph=True)), results(layer))
