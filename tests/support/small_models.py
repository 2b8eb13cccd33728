"""Small models of transformers with random weights, and inputs for them."""

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

import torchkeel

torchkeel.transformers.register()

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
SMALL = {
    "vocab_size": 100,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "initializer_range": 0.3,
    "pad_token_id": 0,
    "bos_token_id": None,
    "eos_token_id": None,
}
EXPERTS = {"num_local_experts": 2, "num_experts_per_tok": 1}
DECODERS = {
    "llama": {},
    "mistral": {"sliding_window": 5},
    "gemma2": {"sliding_window": 5, "attn_logit_softcapping": 1.0, "query_pre_attn_scalar": 3},
    "gpt_oss": {"sliding_window": 5, **EXPERTS},  # has sinks
    "llama4_text": {"attention_chunk_size": 4, "intermediate_size_mlp": 32, **EXPERTS},
    "deepseek_v3": {  # its values have a head size of their own
        "num_key_value_heads": 4,
        "first_k_dense_replace": 2,
        "head_dim": 4,
        "qk_rope_head_dim": 4,
        "qk_nope_head_dim": 8,
        "v_head_dim": 8,
        "kv_lora_rank": 8,
        "q_lora_rank": 8,
    },
}


@pytest.fixture(params=["masks", "offsets"])
def plans(request, monkeypatch):
    """Some GPUs get other calls for a mask than the CPU does. Any device can run both."""
    masks = request.param == "masks"
    monkeypatch.setattr(torchkeel.transformers._plan, "is_fast_with_masks", lambda device: masks)


def pair(kind, auto=AutoModelForCausalLM, **changes):
    """The same random weights, with torchkeel's attention and with eager."""

    def build(attention):
        torch.manual_seed(0)
        config = AutoConfig.for_model(kind, **{**SMALL, **DECODERS.get(kind, {}), **changes})
        return auto.from_config(config, attn_implementation=attention).to(DEVICE).eval()

    return build("torchkeel"), build("eager")


def batch(padding):
    """Three rows of 14 tokens, of which 14, 9 and 2 are real."""
    mask = torch.arange(14) < torch.tensor([[14], [9], [2]])
    mask = {
        "left": mask.flip(1),
        "right": mask,
        "none": mask | True,
        "between": mask.roll(5, 1) ^ mask,
    }[padding]
    mask[0] = True
    tokens = torch.randint(1, 100, mask.shape, generator=torch.Generator().manual_seed(0))
    return {"input_ids": (tokens * mask).to(DEVICE), "attention_mask": mask.long().to(DEVICE)}


def close(found, expected):
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-4)


def logits_and_gradients(model, real=..., **inputs):
    logits = model(**inputs).logits[real]
    grads = torch.autograd.grad(logits.square().mean(), [*model.parameters()], allow_unused=True)
    return logits, grads
