"""Published models with torchkeel, by name and through `enable()`, beside the same without it."""

import contextlib

import pytest
import torch
import transformers

import torchkeel
from small_models import DEVICE

pytestmark = pytest.mark.slow

TEXTS = [
    "The capital of France is",
    "Once upon a time, in a village by the sea, there lived a " * 20,
]
MODELS = {
    "openai-community/gpt2": transformers.AutoModelForCausalLM,
    "HuggingFaceTB/SmolLM2-135M-Instruct": transformers.AutoModelForCausalLM,
    "google-t5/t5-small": transformers.AutoModelForSeq2SeqLM,
    "google-bert/bert-base-uncased": transformers.AutoModelForMaskedLM,
    "google/vit-base-patch16-224": transformers.AutoModelForImageClassification,
    "openai/whisper-tiny": transformers.AutoModelForSpeechSeq2Seq,
}


def inputs_and_labels(name, side):
    torch.manual_seed(0)
    if "vit" in name:
        return {"pixel_values": torch.randn(1, 3, 224, 224)}, torch.tensor([7])
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side=side)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    if "whisper" in name:
        sound = torch.arange(32000).square().mul(1e-6).sin().numpy()
        extractor = transformers.AutoFeatureExtractor.from_pretrained(name)
        inputs = extractor(sound, sampling_rate=16000, return_tensors="pt")
        return inputs, tokenizer(TEXTS[0], return_tensors="pt").input_ids
    inputs = tokenizer(TEXTS, padding=True, truncation=True, max_length=96, return_tensors="pt")
    return inputs, inputs.input_ids.masked_fill(inputs.attention_mask == 0, -100)


def results(name, attention, context):
    """Logits, tokens, and the losses of a fine-tune. In eval mode, as dropout would differ."""
    options = {"attn_implementation": attention, "dtype": torch.float32}
    model = MODELS[name].from_pretrained(name, **options).to(DEVICE)
    (inputs, labels), (prompts, _) = (inputs_and_labels(name, side) for side in ("right", "left"))
    inputs, prompts = ({k: v.to(DEVICE) for k, v in each.items()} for each in (inputs, prompts))
    optimizer, logits, losses = torch.optim.SGD(model.parameters(), lr=2e-4), None, []
    with context():
        tokens = model.generate(**prompts, max_new_tokens=10) if model.can_generate() else None
        for _ in range(3):
            optimizer.zero_grad()
            out = model(**inputs, labels=labels.to(DEVICE))
            logits = out.logits.detach() if logits is None else logits
            losses.append(out.loss.item())
            out.loss.backward()
            optimizer.step()
    return logits, tokens, losses


@pytest.mark.parametrize("name", MODELS)
def test_the_same_outputs_and_losses(name):
    logits, tokens, losses = results(name, "eager", contextlib.nullcontext)
    assert losses[-1] < losses[0]
    for way in ("torchkeel", contextlib.nullcontext), ("sdpa", torchkeel.enable):
        found = results(name, *way)
        assert (found[0] - logits).abs().max() < 1e-4 * logits.abs().max()
        assert tokens is None or torch.equal(found[1], tokens)
        assert found[2] == pytest.approx(losses, rel=1e-4)
