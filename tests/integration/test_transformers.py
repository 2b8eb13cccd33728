"""Models with torchkeel's attention beside the same models with eager attention.

These need transformers, so they stand apart from the tests that run beside each torch release.
"""

import pytest
import torch
import transformers
from transformers import AutoConfig, AutoModel

import torchkeel
from small_models import (  # noqa: F401
    DECODERS,
    DEVICE,
    SMALL,
    batch,
    close,
    logits_and_gradients,
    pair,
    plans,
)

each_decoder = pytest.mark.parametrize("kind", DECODERS)
each_plan = pytest.mark.usefixtures("plans")


@each_plan
@each_decoder
@pytest.mark.parametrize("padding", ["none", "left", "right"])
def test_training(kind, padding):
    inputs = batch(padding)
    close(
        *(
            logits_and_gradients(model, inputs["attention_mask"].bool(), **inputs)
            for model in pair(kind)
        )
    )


@each_plan
@pytest.mark.parametrize("padding", ["none", "left"])
@pytest.mark.parametrize(
    ("kind", "cache"),
    # transformers can't make llama4's mask for a static cache, whatever the attention.
    [(kind, "dynamic") for kind in DECODERS]
    + [(kind, "static") for kind in DECODERS if kind != "llama4_text"],
)
def test_generation(kind, padding, cache):
    options = {
        "max_new_tokens": 6,
        "do_sample": False,
        "return_dict_in_generate": True,
        "output_logits": True,
    }
    options.update(cache_implementation=cache, disable_compile=True)
    close(*(model.generate(**batch(padding), **options).logits for model in pair(kind)))


@each_plan
@pytest.mark.parametrize("kind", ["llama", "gpt_oss"])
def test_generation_after_padding_on_the_right(kind):
    models = pair(kind, sliding_window=64)
    close(*(model.generate(**batch("right"), max_new_tokens=5) for model in models))


@each_plan
def test_padding_between_tokens():
    inputs = batch("between")
    inputs["attention_mask"][:, -1] = inputs["attention_mask"][:, 0] = 1
    real = inputs["attention_mask"].bool()
    close(*(model(**inputs).logits[real] for model in pair("llama")))
    close(*(model.generate(**inputs, max_new_tokens=4) for model in pair("llama")))
    close(*(model(**inputs).logits[real] for model in pair("mistral")))


@each_plan
def test_a_loss_that_counts_padding_on_the_right():
    inputs = batch("right")
    close(*(logits_and_gradients(model, **inputs) for model in pair("llama")))


@pytest.mark.parametrize("padding", ["none", "left", "right"])
@pytest.mark.parametrize(
    ("kind", "changes"),
    [("bert", {}), ("modernbert", {"local_attention": 6, "cls_token_id": 1, "sep_token_id": 1})],
)
def test_encoders(kind, changes, padding):
    inputs = batch(padding)
    real = inputs["attention_mask"].bool()
    close(*(model(**inputs).last_hidden_state[real] for model in pair(kind, AutoModel, **changes)))


@each_plan
@pytest.mark.parametrize("padding", ["left", "right"])
def test_cross_attention(padding):
    sizes = {
        f"{side}_{name}": n
        for side in ("encoder", "decoder")
        for name, n in [("layers", 1), ("attention_heads", 4), ("ffn_dim", 32)]
    }
    models = pair(
        "bart", transformers.AutoModelForSeq2SeqLM, init_std=0.3, forced_eos_token_id=None, **sizes
    )
    inputs = {**batch(padding), "decoder_input_ids": batch("none")["input_ids"][:, :5]}
    close(*(logits_and_gradients(model, **inputs) for model in models))
    close(*(model.generate(**inputs, max_new_tokens=3) for model in models))


@pytest.mark.parametrize("image_tokens", [3, 14, 20])
def test_cross_attention_with_no_mask_sees_every_key(image_tokens):
    def run(attention):
        torch.manual_seed(0)
        options = {**SMALL, "bos_token_id": 1, "cross_attention_layers": [1]}
        config = transformers.MllamaTextConfig(**options, attn_implementation=attention)
        model = transformers.MllamaTextModel(config)
        torch.nn.init.ones_(model.layers[1].cross_attn_attn_gate)  # it starts shut
        image = torch.randn(3, image_tokens, 32, device=DEVICE)
        return model.to(DEVICE).eval()(**batch("none"), cross_attention_states=image)[0]

    close(run("torchkeel"), run("eager"))


def test_text_alone_in_a_model_whose_images_see_themselves():
    vision = {**SMALL, "image_size": 8, "patch_size": 4}
    text = {**SMALL, "sliding_window": 5}
    models = pair(
        "gemma3", AutoModel, text_config=text, vision_config=vision, mm_tokens_per_image=4
    )
    inputs = batch("none")
    inputs["token_type_ids"] = torch.zeros_like(inputs["input_ids"])
    close(*(model(**inputs).last_hidden_state for model in models))
    inputs["token_type_ids"][:, 2:6] = 1
    close(*(model(**inputs).last_hidden_state for model in models))


def test_two_windows_leave_the_narrower():
    masks, tokens = transformers.masking_utils, batch("none")["input_ids"]

    def run(model):
        arguments = model.config, model.get_input_embeddings()(tokens), None, None
        wider = masks.sliding_window_overlay(9)
        mask = masks.create_sliding_window_causal_mask(*arguments, and_mask_function=wider)
        return model(tokens, attention_mask=mask).logits

    close(*map(run, pair("mistral")))


def test_a_mask_that_no_layer_uses_is_not_refused():
    sizes = {"num_experts": 4, "moe_intermediate_size": 8, "shared_expert_intermediate_size": 8}
    close(*(model(**batch("none")).logits for model in pair("qwen2_moe", **sizes)))


@pytest.mark.filterwarnings("ignore:`gradient_checkpointing_enable` is deprecated")
@each_plan
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("layout", ["padded", "packed"])
def test_gradient_checkpointing(layout, reentrant):
    inputs = batch("right")
    if layout == "packed":
        inputs.update(attention_mask=None, position_ids=torch.arange(14, device=DEVICE)[None] % 5)

    def gradients(model):
        model.train().gradient_checkpointing_enable({"use_reentrant": reentrant})
        model(**inputs, labels=inputs["input_ids"]).loss.backward()
        return [weight.grad for weight in model.parameters()]

    close(*map(gradients, pair("llama")))


def test_keys_that_an_indexer_chooses():
    sizes = {**DECODERS["deepseek_v3"], "index_topk": 3, "index_n_heads": 2, "index_head_dim": 8}
    inputs = batch("right")
    real = inputs["attention_mask"].bool()
    close(*(model(**inputs).logits[real] for model in pair("deepseek_v32", **sizes)))


def test_blocks_that_an_indexer_chooses():
    sizes = {"index_block_size": 2, "index_topk_blocks": 2, "index_n_heads": 2, "index_head_dim": 8}
    sizes |= {"sparse_attention_config": {"sparse_attention_freq": [1, 1]}, "rotary_dim": 8}
    models = pair("minimax_m3_vl_text", **sizes, dense_intermediate_size=8, moe_layer_freq=[0, 0])
    assert models[0].model.layers[0].self_attn.indexer is not None
    inputs = batch("left")
    close(*(model(**inputs).logits[inputs["attention_mask"].bool()] for model in models))


def test_attention_dropout_takes_effect():
    model, tokens = pair("llama", attention_dropout=0.5)[0], batch("none")["input_ids"]
    assert not torch.allclose(model(tokens).logits, model.train()(tokens).logits)


def test_dropout_ends_with_training():
    def run(model):
        attention = transformers.AttentionInterface()["torchkeel"]
        q = torch.randn(1, 2, 9, 8, generator=torch.Generator().manual_seed(0)).to(DEVICE)
        return attention(model.model.layers[0].self_attn, q, q, q, None, dropout=0.5)[0]

    model = pair("llama")[0]
    assert torch.equal(run(model), run(model))


@pytest.mark.parametrize("value", [0.5, False, torch.ones(4)])
def test_an_unknown_keyword_is_refused_by_name(value):
    ours, eager = pair("llama")
    with pytest.raises(torchkeel.UnsupportedError, match="score_shift of LlamaAttention"):
        ours(**batch("none"), score_shift=value)
    harmless = {"score_shift": None, "num_items_in_batch": 5, "output_hidden_states": True}
    close(ours(**batch("none"), **harmless).logits, eager(**batch("none")).logits)


@pytest.mark.parametrize("kind", ["deberta", "xglm", "mpt"])
def test_a_model_that_would_never_call_torchkeel_says_so(kind):
    ours, eager = pair(kind, AutoModel)
    with pytest.raises(torchkeel.UnsupportedError, match=r"would never call torchkeel.*eager"):
        ours(**batch("none"))
    assert eager(**batch("none")).last_hidden_state.isfinite().all()


def test_a_model_with_sdpa_of_its_own_runs_and_says_so():
    ours, eager = pair("data2vec-vision", AutoModel, image_size=8, patch_size=4)
    image = torch.randn(2, 3, 8, 8, device=DEVICE)
    with pytest.warns(UserWarning, match=r"would never call torchkeel.*torchkeel.enable"):
        close(ours(image)[0], eager(image)[0])


def test_a_transformers_that_is_too_old_is_named(monkeypatch):
    monkeypatch.setattr("transformers.__version__", "5.3.0")
    with pytest.raises(ImportError, match=r"5\.17 or later, found 5\.3\.0"):
        torchkeel.transformers.register()


def test_a_model_runs_if_one_of_its_parts_calls_torchkeel():
    def run(attention):
        torch.manual_seed(0)
        encoder = AutoConfig.for_model("deberta", **SMALL)
        decoder = AutoConfig.for_model("bert", **SMALL)
        config = transformers.EncoderDecoderConfig.from_encoder_decoder_configs(encoder, decoder)
        model = transformers.AutoModelForSeq2SeqLM.from_config(
            config, attn_implementation=attention
        )
        assert model.encoder.config._attn_implementation == attention
        inputs = batch("right")
        return model.to(DEVICE).eval()(**inputs, decoder_input_ids=inputs["input_ids"]).logits

    close(run("torchkeel"), run("eager"))


@pytest.mark.parametrize(
    "use",
    [
        lambda mask: mask.dtype,
        lambda mask: mask.view(-1),
        lambda mask: mask == 0,
        lambda mask: mask < 0,
        lambda mask: 1 - mask,
        lambda mask: torch.cat([mask, mask]),
        lambda mask: torch.ones(1, device=DEVICE).masked_fill(mask < 0, 0),
    ],
)
def test_a_model_that_computes_with_its_mask_gets_eagers(use):
    def result(model):
        embeddings = model.get_input_embeddings()(batch("left")["input_ids"])
        padding = batch("left")["attention_mask"]
        return use(
            transformers.masking_utils.create_causal_mask(model.config, embeddings, padding, None)
        )

    ours, eager = map(result, pair("llama"))
    assert torch.equal(ours, eager) if isinstance(eager, torch.Tensor) else ours == eager


@pytest.mark.parametrize("kind", ["llama", "gemma2", "gpt_oss"])
def test_a_ready_made_mask(kind):
    mask = torch.randn(3, 1, 14, 14, device=DEVICE)
    mask = mask.masked_fill(mask < -0.5, torch.finfo().min)
    close(
        *(logits_and_gradients(m, **{**batch("none"), "attention_mask": mask}) for m in pair(kind))
    )


@pytest.mark.parametrize("padding", ["none", "right"])
@pytest.mark.parametrize("kind", ["t5", "doge"])
def test_a_learnt_bias_and_its_gradient(kind, padding):
    inputs = batch(padding)
    if kind == "t5":
        inputs["decoder_input_ids"] = inputs["input_ids"][:, :6]
        models = pair(kind, transformers.AutoModelForSeq2SeqLM, d_ff=32, d_kv=8)
    else:
        models = pair(kind)
    close(*(logits_and_gradients(model, **inputs) for model in models))


def test_a_mask_rule_of_ones_own():
    def run(model):
        embeddings = model.get_input_embeddings()(batch("none")["input_ids"])
        mask = transformers.masking_utils.create_causal_mask(
            model.config, embeddings, None, None, or_mask_function=lambda b, h, q, k: k < 3
        )
        return model(inputs_embeds=embeddings, attention_mask=mask).logits

    close(*map(run, pair("llama")))


def test_what_it_cannot_honour_is_refused():
    model, tokens = pair("llama")[0], batch("none")["input_ids"]
    with pytest.raises(torchkeel.UnsupportedError, match=r"output_attentions.*eager"):
        model(tokens, output_attentions=True)
    with pytest.raises(torchkeel.UnsupportedError, match="outside the attention interface"):
        pair("bloom")[0](tokens)
