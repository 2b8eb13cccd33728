"""Models of diffusers and timm under `enable()`. test_every_model.py installs them."""

# ruff: noqa: E402
import sys
import types

# timm needs torchvision, but not its compiled operators, which load only beside one build of torch.
sys.modules["torchvision._meta_registrations"] = types.ModuleType("unused")

import diffusers
import pytest
import timm
import torch

import torchkeel


def dit():
    sizes = {"num_attention_heads": 4, "attention_head_dim": 32, "num_layers": 2, "sample_size": 48}
    model, step = diffusers.DiTTransformer2DModel(**sizes), torch.tensor([3, 500])
    return model, (torch.randn(2, 4, 48, 48), step, step)


def unet():
    model = diffusers.UNet2DConditionModel(
        down_block_types=["CrossAttnDownBlock2D"],
        up_block_types=["CrossAttnUpBlock2D"],
        block_out_channels=[64],
        layers_per_block=1,
        attention_head_dim=2,
        cross_attention_dim=32,
    )
    return model, (torch.randn(1, 4, 32, 32), 7, torch.randn(1, 77, 32))


def vit():
    return timm.create_model("vit_tiny_patch16_384", depth=2), (torch.randn(2, 3, 384, 384),)


def beit():
    """It has a position bias, which is left to torch where that needs a gradient."""
    model = timm.models.Beit(384, embed_dim=192, depth=2, num_heads=3, use_rel_pos_bias=True)
    for name, weight in model.named_parameters():
        if "relative_position" in name:
            torch.nn.init.normal_(weight).requires_grad_(False)
    return model, (torch.randn(2, 3, 384, 384),)


def taken():
    return torchkeel.routed().get("scaled_dot_product_attention", {"taken": 0})["taken"]


@pytest.mark.parametrize("make", [dit, unet, vit, beit])
def test_the_same_outputs_and_gradients(make):
    torch.manual_seed(0)
    model, inputs = make()
    weights = [weight for weight in model.eval().parameters() if weight.requires_grad]

    def step():
        out = model(*inputs)
        out = getattr(out, "sample", out)
        return out, torch.autograd.grad(out.square().mean(), weights, allow_unused=True)

    expected = step()
    with torchkeel.enable():
        before = taken()
        torch.testing.assert_close(step(), expected, rtol=1e-3, atol=1e-5)
        assert taken() >= before + 2
