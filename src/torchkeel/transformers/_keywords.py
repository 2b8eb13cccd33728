"""The keywords of an attention call. Each takes effect, is known to have none, or is refused."""

from typing import Any

from .._core.native import UnsupportedError

_READ = """
    cu_seq_lens_q cu_seq_lens_k position_ids is_causal sliding_window output_attentions
    indices block_indices read_index write_index block_table
"""
# Hints to flash-attn, which these kernels don't need.
_HINTS = "max_length_q max_length_k max_seqlen_q max_seqlen_k deterministic"
# A model hands each of its layers whatever it was called with. These are for its other parts.
_PASSING = """
    input_ids inputs_embeds decoder_inputs_embeds decoder_position_ids position_embeddings
    token_type_ids special_tokens_mask offset_mapping length overflow_to_sample_mapping
    use_cache cache past_key_values cache_position next_sequence_length seq_idx
    labels shift_labels num_items_in_batch logits_to_keep logits_indices logits_processor_args
    return_dict output_hidden_states output_router_logits output_hidden_states_before_downsampling
    image_sizes grid_thw image_grid_thw second_per_grid_ts mm_token_type_ids
    interpolate_pos_encoding always_partition cache_offset cycle_offset t_cond timestep_embeds
    mamba_attention_mask cross_attention_mask full_text_row_masked_out_mask
    user_delay_pattern_mask moshi_delay_pattern_mask
"""
_KNOWN = frozenset(f"{_READ} {_HINTS} {_PASSING}".split())


def refuse(what: str) -> UnsupportedError:
    return UnsupportedError(
        f'torchkeel attention can\'t honour {what}. Use attn_implementation="eager" for it.'
    )


def check_keywords(module: object, keywords: dict[str, Any]) -> None:
    for name, value in keywords.items():
        if value is not None and name not in _KNOWN:
            raise refuse(f"the argument {name} of {type(module).__name__}")
    if keywords.get("output_attentions"):
        raise refuse("output_attentions=True, since it never stores the weights")
