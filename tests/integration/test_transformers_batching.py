"""Continuous batching, beside each request generated alone with eager attention."""

import pytest
import torch
import transformers

import torchkeel
from small_models import DEVICE, batch, pair

PROMPTS = [row[:n].tolist() for row, n in zip(batch("none")["input_ids"], (14, 9, 2), strict=True)]


def generate_batch(model):
    config = transformers.GenerationConfig(max_new_tokens=8, do_sample=False, eos_token_id=-1)
    # So few tokens that a prompt is cut in two, and shares its batch with others that decode.
    sizes = transformers.ContinuousBatchingConfig(num_blocks=64, max_batch_tokens=10)
    results = model.generate_batch(PROMPTS, config, sizes, progress_bar=False)
    return [result.generated_tokens for result in results.values()]


@pytest.mark.parametrize("kind", ["llama", "mistral", "gemma2", "gpt_oss"])
def test_the_same_tokens(kind, monkeypatch):
    ours, eager = pair(kind)
    calls, attention = [], torchkeel.attend.attention
    monkeypatch.setattr(
        torchkeel.attend, "attention", lambda *a, **k: calls.append(k) or attention(*a, **k)
    )
    alone = [eager.generate(torch.tensor([p], device=DEVICE), max_new_tokens=8) for p in PROMPTS]
    assert generate_batch(ours) == [tokens[0, -8:].tolist() for tokens in alone]
    assert calls
    assert ours.config._attn_implementation == "torchkeel"


def test_chunks_are_refused():
    with pytest.raises(torchkeel.UnsupportedError, match="chunked attention in continuous"):
        generate_batch(pair("llama4_text")[0])
