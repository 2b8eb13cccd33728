"""Packed sequences, beside eager attention on the same input or on each sequence alone."""

import pytest
import torch
import transformers
from transformers import AutoModel

import torchkeel
from small_models import DEVICE, batch, close, logits_and_gradients, pair

LENGTHS = [3, 8, 1, 2]
TOKENS = batch("none")["input_ids"]
each_mask = pytest.mark.parametrize("kind", ["llama", "gemma2", "llama4_text"])


def positions(lengths, first=0):
    return torch.cat([torch.arange(n, device=DEVICE) for n in lengths])[None] + first


def offsets(lengths):
    starts = torch.tensor([0, *lengths], device=DEVICE).cumsum(0)
    return {"cu_seq_lens_q": starts, "cu_seq_lens_k": starts}


def apart(model, tokens, lengths, first=0):
    parts = tokens.flatten()[None].split(lengths, 1)
    results = (model(p, position_ids=positions(p.shape[1:], first))[0][0] for p in parts)
    return torch.cat([*results])


@pytest.mark.parametrize("first", [0, 2])
@pytest.mark.parametrize(
    ("kind", "changes"),
    [("llama", {}), ("gemma2", {}), ("roberta", {"is_decoder": True})],
)
def test_positions_that_restart_in_a_model_with_a_cache(kind, changes, first):
    ours, eager = pair(kind, **changes)
    found = ours(TOKENS[:1], position_ids=positions(LENGTHS, first), use_cache=True).logits
    close(found[0], apart(eager, TOKENS[:1], LENGTHS, first))


@each_mask
@pytest.mark.parametrize("first", [0, 2])
def test_positions_that_restart_in_training(kind, first):
    inputs = {"input_ids": TOKENS, "position_ids": positions(LENGTHS, first), "use_cache": False}
    close(*(logits_and_gradients(model, **inputs) for model in pair(kind)))


def test_positions_that_restart_in_an_encoder():
    models = pair("roberta", AutoModel)
    close(*(model(TOKENS[:1], position_ids=positions(LENGTHS, 2))[0] for model in models))


@pytest.mark.parametrize("use_cache", [False, True])
def test_an_attention_mask_overrules_positions(use_cache):
    inputs = {**batch("none"), "position_ids": positions(LENGTHS), "use_cache": use_cache}
    close(*(model(**inputs).logits for model in pair("llama")))


def test_positions_that_jump_ahead_stay_one_sequence():
    close(*(model(TOKENS, position_ids=3 * positions([14])).logits for model in pair("llama")))


@each_mask
@pytest.mark.parametrize("lengths", [LENGTHS, [*LENGTHS, 0, 5, 9]])
def test_offsets(kind, lengths):
    """Rotary embedding depends on distances alone, so the positions need not restart."""
    ours, eager = pair(kind)
    tokens = TOKENS[: sum(lengths) // 14]
    found = ours(tokens, **offsets(lengths)).logits.flatten(0, 1)
    close(found, apart(eager, tokens, [n for n in lengths if n]))


@each_mask
def test_a_flattening_collator(kind):
    ours, eager = pair(kind)
    collator = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=True)
    inputs = collator([{"input_ids": part.tolist()} for part in TOKENS[0].split(LENGTHS)])
    inputs = {name: t.to(DEVICE) if torch.is_tensor(t) else t for name, t in inputs.items()}
    close(ours(**inputs, use_cache=False).logits[0], apart(eager, TOKENS[:1], LENGTHS))


@each_mask
@pytest.mark.parametrize(
    ("padding", "counted", "lengths"),
    [
        ("right", [6, 8, 2, 12, 14], [6, 8, 2, 7, 2]),
        ("left", [6, 8, 7, 7, 14], [6, 8, 2, 7, 2]),
        ("right", [6, 8, 2, 7, 2], [6, 8, 2, 7, 2]),
        ("left", [6, 8, 2, 7, 2], [6, 8, 2, 7, 2]),
    ],
    ids=["places, right", "places, left", "tokens, right", "tokens, left"],
)
def test_offsets_with_padding(kind, padding, counted, lengths):
    ours, eager = pair(kind)
    inputs = batch(padding)
    real = inputs["attention_mask"].bool()
    found = ours(**inputs, **offsets(counted)).logits[real]
    close(found, apart(eager, inputs["input_ids"][real], lengths))


def test_padding_after_each_sequence_under_a_window():
    ours, eager = pair("mistral")
    real = torch.tensor([[1] * 7 + [0] * 2 + [1] * 4 + [0]], device=DEVICE).bool()
    found = ours(TOKENS[:1], attention_mask=real, **offsets([9, 5])).logits[real]
    close(found, apart(eager, TOKENS[:1][real], [7, 4]))


def test_offsets_and_positions_both_count():
    ours, eager = pair("llama")
    inputs = {"position_ids": positions([3, 11]), **offsets([11, 3]), "use_cache": False}
    close(ours(TOKENS[:1], **inputs).logits[0], apart(eager, TOKENS[:1], [3, 8, 3]))


def test_offsets_beside_a_ready_made_mask():
    ours, eager = pair("llama")
    mask = torch.ones(1, 1, 14, 14, dtype=torch.bool, device=DEVICE).tril()
    found = ours(TOKENS[:1], attention_mask=mask, **offsets(LENGTHS)).logits
    close(found[0], apart(eager, TOKENS[:1], LENGTHS))


def test_tokens_past_the_last_offset_are_one_more_sequence():
    ours, eager = pair("llama")
    close(ours(TOKENS[:1], **offsets([3, 8])).logits[0], apart(eager, TOKENS[:1], [3, 8, 3]))


def on_the_cpu(model, **inputs):
    """On a GPU, a refusal is a failed assertion, which the process can't recover from."""
    return model.cpu()(**{name: tensor.cpu() for name, tensor in inputs.items()})


@pytest.mark.parametrize(
    ("kind", "inputs", "what"),
    [
        ("llama", offsets([3, 50]), "end at 53 and 53, in a layer of 42 queries"),
        ("bert", offsets([3, 8]), "end at 11 and 11, in a layer of 42 queries"),
        ("llama4_text", offsets([20, 22]), "from one row into the next"),
        ("llama", {"cu_seq_lens_k": offsets([42])["cu_seq_lens_k"]}, "without the other"),
    ],
)
def test_offsets_that_do_not_fit_are_refused(kind, inputs, what):
    with pytest.raises(torchkeel.UnsupportedError, match=what):
        on_the_cpu(pair(kind, AutoModel)[0], input_ids=TOKENS, **inputs)


def test_offsets_out_of_order_are_named():
    with pytest.raises(ValueError, match="cu_seq_lens_q must be one row of offsets"):
        on_the_cpu(pair("llama")[0], **batch("left"), **offsets([8, -3, 37]))
