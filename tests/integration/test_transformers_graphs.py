"""Models in one graph, with no wait for the device."""

import pytest
import torch
import transformers
from transformers import AutoModel

from small_models import DEVICE, batch, close, logits_and_gradients, pair, plans  # noqa: F401

TOKENS = batch("none")["input_ids"]
POSITIONS = torch.tensor([[0, 1, 2, 0, 1, 2, 3, 4, 5, 6, 7, 0, 0, 1]], device=DEVICE)
STARTS = torch.tensor([0, 3, 11, 12, 14], device=DEVICE)
OFFSETS = {"cu_seq_lens_q": STARTS, "cu_seq_lens_k": STARTS}
INPUTS = {
    "plain": {"input_ids": TOKENS},
    "padded": batch("right"),
    "positions": {"input_ids": TOKENS, "position_ids": POSITIONS, "use_cache": False},
    "offsets": {"input_ids": TOKENS[:1], **OFFSETS},
    "both": {"input_ids": TOKENS[:1], "position_ids": POSITIONS, "use_cache": False, **OFFSETS},
}


def whole(function, **options):
    torch.compiler.reset()
    return torch.compile(function, fullgraph=True, **{"backend": "aot_eager", **options})


@pytest.mark.parametrize("name", INPUTS)
@pytest.mark.parametrize("kind", ["llama", "gemma2"])
def test_a_training_step_reads_no_value(kind, name):
    """A tensor on the device `meta` has none to read, and gets a GPU's calls."""
    model = pair(kind)[0].to("meta").train()
    inputs = {k: v.to("meta") if torch.is_tensor(v) else v for k, v in INPUTS[name].items()}
    with pytest.MonkeyPatch.context() as patch:  # transformers itself reads the positions
        patch.setattr(transformers.masking_utils, "is_tracing", lambda tensor: True)
        logits, grads = logits_and_gradients(model, **inputs)
    assert logits.shape == (*inputs["input_ids"].shape, 100)
    assert all(grad.is_meta for grad in grads)


@pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")
@pytest.mark.parametrize("cache", [transformers.DynamicCache, transformers.StaticCache])
@pytest.mark.parametrize("kind", ["llama", "gemma2"])
def test_decoding_reads_no_value(kind, cache):
    model, tokens = pair(kind)[0].to("meta"), TOKENS.to("meta")
    sizes = {"max_cache_len": 20} if cache is transformers.StaticCache else {}
    cache = cache(config=model.config, **sizes)
    for first, end in (0, 9), (9, 13), (13, 14):
        with torch.no_grad():
            logits = model(tokens[:, first:end], tokens[:, :end], past_key_values=cache).logits
        assert logits.shape == (3, end - first, 100)


@pytest.mark.lengthy
@pytest.mark.usefixtures("plans")
@pytest.mark.parametrize(
    ("kind", "name"),
    [("llama", "plain"), ("gemma2", "padded"), ("llama4_text", "positions"), ("llama", "both")],
)
def test_a_model_is_one_graph(kind, name):
    model = pair(kind, num_hidden_layers=1)[0]
    real = INPUTS[name].get("attention_mask", torch.ones_like(INPUTS[name]["input_ids"])).bool()
    with torch.no_grad():
        found = whole(model, backend="eager")(**INPUTS[name]).logits
        close(found[real], model(**INPUTS[name]).logits[real])


@pytest.mark.lengthy
def test_one_graph_serves_any_packing():
    """It has room for some sequences, past which another call takes over."""
    ours, eager = pair("mistral", num_hidden_layers=1)
    compiled, tokens = whole(ours), TOKENS.flatten().repeat(10)[None]
    for length in 420, 150, 7:
        positions = torch.arange(420, device=DEVICE)[None] % length
        inputs = {"input_ids": tokens, "position_ids": positions, "use_cache": False}
        with torch.compiler.set_stance("default" if length == 420 else "fail_on_recompile"):
            close(*(logits_and_gradients(model, **inputs) for model in (compiled, eager)))


@pytest.mark.lengthy
@pytest.mark.parametrize("kind", ["bert", "t5"])
def test_an_encoder_and_a_position_bias_are_one_graph(kind):
    # T5 copies its configuration to make a cache, which older compilers can't trace.
    ours, eager = pair(kind, AutoModel, num_hidden_layers=1, use_cache=False)
    inputs = {**batch("right"), **({"decoder_input_ids": TOKENS} if kind == "t5" else {})}
    close(whole(ours, backend="eager")(**inputs)[0], eager(**inputs)[0])


@pytest.mark.lengthy
@pytest.mark.usefixtures("plans")
def test_generation_with_a_static_cache_is_one_graph_for_all_steps():
    ours, eager = pair("llama", num_hidden_layers=1)
    graphs = []
    config = transformers.CompileConfig(
        fullgraph=True, mode=None, backend=lambda graph, inputs: graphs.append(graph) or graph
    )
    config._compile_all_devices = True
    options = {"max_new_tokens": 6, "return_dict_in_generate": True, "output_logits": True}
    torch.compiler.reset()
    found = ours.generate(
        **batch("left"), **options, cache_implementation="static", compile_config=config
    )
    close(found.logits, eager.generate(**batch("left"), **options).logits)
    assert len(graphs) == 1


@pytest.mark.lengthy
@pytest.mark.filterwarnings("ignore:`gradient_checkpointing_enable` is deprecated")
def test_checkpoints_in_one_graph():
    ours, eager = pair("llama", num_hidden_layers=1)
    ours.train().gradient_checkpointing_enable()
    ours.disable_input_require_grads()  # a hook of transformers that no graph can hold
    inputs = {**batch("right"), "use_cache": False}
    close(*(logits_and_gradients(model, **inputs) for model in (whole(ours), eager)))


@pytest.mark.lengthy
def test_an_exported_model_takes_other_padding():
    ours, eager = pair("llama", num_hidden_layers=1, use_cache=False)
    program = torch.export.export(ours, (), batch("none")).module()
    close(program(**batch("right")).logits, eager(**batch("right")).logits)
