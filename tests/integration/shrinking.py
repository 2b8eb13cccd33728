"""Small forms of any model type's default configuration, from the smallest on."""

import contextlib
import re

import transformers

WIDTHS = """hidden_size d_model n_embd dim embed_dim emb_dim embedding_size hidden_dim output_dim
    out_hidden_size projection_dim decoder_hidden_size encoder_hidden_size attention_hidden_size"""
HEADS = """num_attention_heads n_head n_heads num_heads encoder_attention_heads attention_heads
    decoder_attention_heads encoder_num_attention_heads decoder_num_attention_heads"""
DEPTHS = """num_hidden_layers num_layers n_layer n_layers encoder_layers decoder_layers depth
    num_decoder_layers encoder_num_hidden_layers decoder_num_hidden_layers"""
# These leave the width of a layer as it is.
INNER = {
    48: """intermediate_size d_ff ffn_dim encoder_ffn_dim decoder_ffn_dim n_inner ffn_hidden_size
        moe_intermediate_size shared_expert_intermediate_size intermediate_size_mlp mlp_dim
        expert_ffn_hidden_size dense_intermediate_size shared_intermediate_size""",
    4: """num_local_experts num_experts n_routed_experts index_topk index_block_size
        attention_chunk_size""",
    2: "num_experts_per_tok num_experts_per_token moe_topk top_k_experts index_topk_blocks",
    1: "n_group topk_group num_expert_group n_shared_experts",
    5: "sliding_window",
    8: "mamba_chunk_size mamba_d_state",
}
NARROW = {
    32: WIDTHS,
    4: HEADS,
    2: "num_key_value_heads",
    8: """head_dim d_kv qk_rope_head_dim qk_nope_head_dim v_head_dim kv_lora_rank q_lora_rank
        rotary_dim mamba_n_heads mamba_d_head""",
    64: "mamba_d_ssm",
}
VOCABULARY = 300
# What a default configuration leaves open, or has at odds with a few layers.
NEEDS = {
    "autoformer informer time_series_transformer": {"prediction_length": 4, "num_time_features": 1},
    "conditional_detr dab-detr deformable_detr detr table-transformer": {"num_queries": 4},
    "mamba2": {"num_heads": 4, "hidden_size": 16, "head_dim": 8, "n_groups": 1},
    "bamba": {"attn_layer_indices": [1]},
    "chameleon emu3": {"vocabulary_map": {"<image>": 2, "<|extra_200|>": 1}},
    "dbrx": {"d_model": 32, "attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0}},
    "deepseek_v2 dots1": {"num_experts_per_tok": 2, "n_routed_experts": 4, "n_shared_experts": 1},
    "esm": {"vocab_size": 33, "pad_token_id": 1},
    "gemma3n_text": {"num_kv_shared_layers": 0},
    "granitemoehybrid": {"num_hidden_layers": 2, "layer_types": ["mamba", "attention"]},
    "grounding-dino mm-grounding-dino lw_detr": {"num_queries": 4},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "lfm2_moe": {"num_hidden_layers": 2, "layer_types": ["conv", "full_attention"]},
    "nemotron": {"num_key_value_heads": 48},
}


def _parts(config):
    yield config
    for part in vars(config).values():
        if isinstance(part, transformers.PreTrainedConfig):
            yield from _parts(part)


def _whole(config, names):
    return [name for name in names.split() if type(vars(config).get(name)) is int]


def _set(config, sizes):
    for size, names in sizes.items():
        for name in _whole(config, names):
            if vars(config)[name] > 0:
                setattr(config, name, size)


def _thin(config):
    """Also fills in what a default leaves open."""
    _set(config, INNER)
    for name, value in [*vars(config).items()]:
        if type(value) is int and value > 48 and re.search(r"intermediate|ffn_|experts$", name):
            setattr(config, name, 48)
        elif type(value) is int and value > 4096 and name == "max_position_embeddings":
            setattr(config, name, 4096)
        elif value is None and name in ("image_token_id", "image_token_index", "video_token_index"):
            setattr(config, name, 2)
        elif value is None and name == "head_dim":
            config.head_dim = config.hidden_size // config.num_attention_heads


def _shallow(config):
    """Keeps the first layer of each kind."""
    for name in _whole(config, DEPTHS):
        depth = vars(config)[name]
        lists = {k: v for k, v in vars(config).items() if type(v) is list and len(v) == depth}
        kinds = [v for v in lists.values() if all(isinstance(kind, str) for kind in v)]
        kept = sorted({0, 1, *(v.index(kind) for v in kinds for kind in v)})
        if depth > len(kept):
            vars(config).update({k: [v[i] for i in kept] for k, v in lists.items()})
            setattr(config, name, len(kept))


def _few_words(config):
    for name, value in [*vars(config).items()]:
        if type(value) is int and value > VOCABULARY:
            if "vocab" in name:
                setattr(config, name, VOCABULARY)
            elif name.endswith(("token_id", "token_index")):
                setattr(config, name, 100 + value % 200)


def _small_images(config):
    if len(_whole(config, "image_size patch_size")) == 2 and not hasattr(config, "window_size"):
        config.image_size = 4 * config.patch_size


def _narrow(config):
    _set(config, NARROW)
    if re.match(r"(glm4v|glm_image|hunyuan_vl).*_text", config.model_type):
        config.rope_parameters.update(mrope_section=[2, 1, 1], partial_rotary_factor=1.0)
    if _whole(config, "upsample_groups"):
        config.upsample_groups = 32
    if _whole(config, "kv_lora_rank"):
        config.num_key_value_heads, config.qk_head_dim = 4, 16


def _two_heads(config):
    """Of their usual size, on which a rotary embedding may count."""
    widths, heads = _whole(config, WIDTHS), _whole(config, HEADS)
    if widths and heads:
        size = vars(config).get("head_dim") or vars(config)[widths[0]] // vars(config)[heads[0]]
        _set(config, {2 * size: WIDTHS, 2: f"{HEADS} num_key_value_heads"})


def configurations(kind):
    """Functions, each of which makes one."""
    needs = next((needs for kinds, needs in NEEDS.items() if kind in kinds.split()), {})

    def make(*changes):
        config = transformers.AutoConfig.for_model(kind, **needs)
        for part in _parts(config):
            for change in (_thin, *changes):
                with contextlib.suppress(AttributeError):  # It derives that size from others.
                    change(part)
        return config

    yield lambda: make(_shallow, _few_words, _narrow, _small_images)
    yield lambda: make(_shallow, _few_words, _two_heads, _small_images)
    yield lambda: make(_shallow, _few_words, _narrow)
    yield lambda: make(_shallow, _narrow)
    yield lambda: make(_few_words, _narrow)
    yield lambda: make(_shallow, _few_words)
    yield make
