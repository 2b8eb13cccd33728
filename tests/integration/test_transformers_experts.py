"""Layers of experts on torchkeel's grouped products, beside the same layers in eager."""

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.integrations import moe

import torchkeel
from small_models import DEVICE, SMALL, batch, close, logits_and_gradients, pair

MIXTURES = {
    "qwen3_moe": {"num_experts": 8, "moe_intermediate_size": 12},
    "gpt_oss": {"num_local_experts": 8},  # has biases, transposed weights and a gate of its own
    "nemotron_h": {  # has no gate
        "layers_block_type": ["moe", "attention"],
        "n_routed_experts": 8,
        "moe_intermediate_size": 12,
        "moe_shared_expert_intermediate_size": 12,
    },
}


def mixtures(kind):
    """A pair whose first also has torchkeel's experts."""
    models = pair(kind, **MIXTURES[kind], num_experts_per_tok=3)
    for model, name in zip(models, ("torchkeel", "eager"), strict=True):
        model.set_experts_implementation(name)
        torch.manual_seed(0)
        for weight_name, weight in model.named_parameters():
            if weight_name.endswith("proj_bias"):  # they start as zeros
                torch.nn.init.normal_(weight, std=0.3)
    return models


@pytest.mark.parametrize("kind", MIXTURES)
def test_experts(kind):
    ours, eager = mixtures(kind)
    with torch.profiler.profile(acc_events=True) as profile:
        found = logits_and_gradients(ours, **batch("none"), use_cache=False)
    assert "torchkeel::grouped_mm" in {event.name for event in profile.events()}
    close(found, logits_and_gradients(eager, **batch("none"), use_cache=False))


@pytest.mark.parametrize("kind", ["qwen3_moe", "gpt_oss"])
def test_experts_of_another_process_add_nothing(kind):
    ours, eager = (model.model.layers[0].mlp.experts for model in mixtures(kind))
    tokens, weights = torch.randn(3, 32, device=DEVICE), torch.rand(3, 2, device=DEVICE)
    chosen = torch.tensor([[8, 2], [8, 8], [7, 0]], device=DEVICE)
    expected = eager(tokens, chosen.clamp(max=7), weights * (chosen < 8))
    close(ours(tokens, chosen, weights), expected)


def test_experts_compile_whole_and_follow_autocast():
    ours, eager = (model.model.layers[0].mlp for model in mixtures("qwen3_moe"))
    tokens = torch.randn(2, 5, 32, device=DEVICE)
    close(torch.compile(ours, fullgraph=True, backend="aot_eager")(tokens), eager(tokens))
    with torch.autocast(DEVICE, torch.bfloat16):
        torch.testing.assert_close(ours(tokens), eager(tokens), rtol=0.02, atol=0.05)


def test_a_norm_after_each_expert():
    ours, eager = (model.model.layers[0].mlp.experts for model in mixtures("qwen3_moe"))
    scales = torch.rand(8, 32, device=DEVICE)

    def norm(rows, experts):
        return torch.nn.functional.rms_norm(rows, [32]) * scales[experts] + 1

    ours.has_post_expert_norm, ours._apply_post_expert_norm = True, norm
    tokens, weights = torch.randn(3, 32, device=DEVICE), torch.rand(3, 2, device=DEVICE)
    chosen = torch.tensor([[8, 2], [5, 1], [7, 0]], device=DEVICE)  # 8 is another process's
    expected = sum(
        norm(eager(tokens, experts[:, None], torch.ones_like(weight)[:, None]), experts)
        * weight[:, None]
        for experts, weight in zip(chosen.clamp(max=7).T, (weights * (chosen < 8)).T, strict=True)
    )
    close(ours(tokens, chosen, weights), expected)


def test_an_unknown_flag_is_refused_by_name():
    ours, eager = mixtures("qwen3_moe")
    layer = ours.model.layers[0].mlp.experts
    layer.has_input_norm = False
    close(ours(**batch("none")).logits, eager(**batch("none")).logits)
    layer.has_input_norm = True
    with pytest.raises(
        torchkeel.UnsupportedError, match=r"has_input_norm of Qwen3MoeExperts.*eager"
    ):
        ours(**batch("none"))


def test_an_option_of_a_later_transformers_is_refused_by_name(monkeypatch):
    def later(experts_class=None, *, output_scale=1.0):
        return experts_class

    ours, eager = mixtures("qwen3_moe")
    monkeypatch.setattr(moe, "use_experts_implementation", later)
    torchkeel.transformers.register()
    layer = ours.model.layers[0].mlp.experts
    layer.output_scale = 1.0
    close(ours(**batch("none")).logits, eager(**batch("none")).logits)
    layer.output_scale = 0.5
    with pytest.raises(torchkeel.UnsupportedError, match="output_scale of Qwen3MoeExperts"):
        ours(**batch("none"))


def test_experts_that_would_never_call_torchkeel_say_so():
    def run(kind):
        config = AutoConfig.for_model(kind, **SMALL, kv_channels=8)
        model = AutoModelForCausalLM.from_config(config, experts_implementation="torchkeel")
        return model.to(DEVICE)(**batch("none")).logits

    assert run("llama").isfinite().all()  # it has no experts to ask about
    with pytest.raises(torchkeel.UnsupportedError, match=r"never call torchkeel's experts.*eager"):
        run("jetmoe")
