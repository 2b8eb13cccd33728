"""Runs every model type of transformers, shrunk, with eager attention, SDPA and ours.

    python every_model.py [TYPE]...

prints a line of JSON for each. A type that can't be shrunk or fed by these rules is `untried`.
"""

import contextlib
import copy
import inspect
import json
import signal
import sys
import warnings

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_MAPPING_NAMES

import torchkeel

SIZES = {
    32: "hidden_size d_model n_embd dim embed_dim emb_dim embedding_size hidden_dim projection_dim",
    48: "intermediate_size d_ff ffn_dim encoder_ffn_dim decoder_ffn_dim n_inner moe_intermediate_size"
    " shared_expert_intermediate_size intermediate_size_mlp ffn_hidden_size",
    4: "num_attention_heads n_head n_heads num_heads encoder_attention_heads decoder_attention_heads"
    " num_local_experts num_experts n_routed_experts",
    2: "num_key_value_heads num_experts_per_tok",
    8: "head_dim d_kv qk_rope_head_dim qk_nope_head_dim v_head_dim kv_lora_rank q_lora_rank rotary_dim",
    1: "n_group topk_group",
    5: "sliding_window",
}
DEPTHS = (
    "num_hidden_layers num_layers n_layer n_layers encoder_layers decoder_layers num_decoder_layers"
)
MOST_PARAMETERS = 40e6
MOST_SECONDS = 20


def shrink(config):
    for size, names in SIZES.items():
        for name in names.split():
            if type(vars(config).get(name)) is int:
                setattr(config, name, size)
    if hasattr(config, "kv_lora_rank"):
        config.num_key_value_heads, config.qk_head_dim = 4, 16
    for name in DEPTHS.split():
        if type(depth := vars(config).get(name)) is int and depth > 2:
            # Six layers hold each kind of most patterns.
            kept = min(depth, 6 if len(set(getattr(config, "layer_types", None) or ())) > 1 else 2)
            for other, value in [*vars(config).items()]:
                if isinstance(value, list) and len(value) == depth:
                    vars(config)[other] = value[:kept]
            setattr(config, name, kept)
    for part in vars(config).values():
        if isinstance(part, transformers.PreTrainedConfig):
            shrink(part)
    return config


def inputs_of(model):
    takes, config = inspect.signature(model.forward).parameters, model.config
    torch.manual_seed(0)
    tokens, real = torch.randint(3, 20, (2, 12)), torch.arange(12) < torch.tensor([[12], [7]])
    main, given = model.main_input_name, {}
    if main == "input_ids":
        given = {"input_ids": tokens, "attention_mask": real.long()}
    if main == "pixel_values" or ("pixel_values" in takes and hasattr(model, "get_text_features")):
        vision = getattr(config, "vision_config", config)
        side = getattr(vision, "image_size", 64)
        sides = [side] * 2 if isinstance(side, int) else side
        given["pixel_values"] = torch.randn(2, getattr(vision, "num_channels", 3), *sides)
    if main == "input_values":
        given = {
            main: torch.randn(2, 4000),
            "attention_mask": (torch.arange(4000) < torch.tensor([[4000], [2500]])).long(),
        }
    if main == "input_features":
        given = {main: torch.randn(2, config.num_mel_bins, 2 * config.max_source_positions)}
    if "decoder_input_ids" in takes:
        given["decoder_input_ids"] = tokens[:, :5]
    return given, real


def run(config, attention):
    torch.manual_seed(0)
    model = transformers.AutoModel.from_config(
        copy.deepcopy(config), attn_implementation=attention, dtype=torch.float32
    )
    given, real = inputs_of(model.eval())
    with torch.no_grad():
        result = next(value for value in model(**given).values() if isinstance(value, torch.Tensor))
    return result[real] if result.shape[:2] == real.shape else result


def agree(found, expected):
    return (
        found.shape == expected.shape
        and (found - expected).abs().max() <= 2e-3 * expected.abs().max()
    )


def outcome(kind):
    try:
        config = shrink(transformers.AutoConfig.for_model(kind))
        for part in (config, *vars(config).values()):
            if isinstance(part, transformers.PreTrainedConfig) and hasattr(
                part, "initializer_range"
            ):
                part.initializer_range = 0.2  # Attention would otherwise be almost uniform.
        with torch.device("meta"):
            assert (
                transformers.AutoModel.from_config(copy.deepcopy(config)).num_parameters()
                < MOST_PARAMETERS
            )
        eager = run(config, "eager")
        assert eager.isfinite().all()
    except Exception as error:
        return {"ours": "untried", "why": repr(error)[:100]}
    found = {"sdpa": False}
    with contextlib.suppress(Exception):
        found["sdpa"] = bool(agree(run(config, "sdpa"), eager))
    try:
        return {**found, "ours": "same" if agree(run(config, "torchkeel"), eager) else "differs"}
    except torchkeel.UnsupportedError as error:
        return {**found, "ours": "refused", "why": str(error)[:150]}
    except Exception as error:
        return {**found, "ours": "crashed", "why": repr(error)[:150]}


def _too_long(*_):
    raise TimeoutError


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    torchkeel.transformers.register()
    signal.signal(signal.SIGALRM, _too_long)
    for kind in sys.argv[1:] or MODEL_MAPPING_NAMES:
        signal.alarm(MOST_SECONDS)
        print(json.dumps({"type": kind, **outcome(kind)}), flush=True)
