"""Guesses at inputs for any model of transformers, from the richest on."""

import contextlib
import inspect

import torch

# The second row is padded on the right.
REAL = torch.arange(12) < torch.tensor([[12], [7]])


def _first(config, names, usual):
    found = (getattr(config, name, None) for name in names.split())
    return next((value for value in found if value), usual)


def _padding(length):
    return (torch.arange(length) < torch.tensor([[length], [length * 5 // 8]])).long()


def _images(config):
    vision = _first(config, "vision_config", config)
    side, channels = _first(vision, "image_size", 128), _first(vision, "num_channels", 3)
    sides = [side] * 2 if isinstance(side, int) else side
    yield {"pixel_values": torch.randn(2, channels, *sides)}
    yield {"pixel_values": torch.randn(2, _first(vision, "num_frames", 2), channels, *sides)}
    if isinstance(patch := getattr(vision, "patch_size", None), int):
        grid = torch.tensor([[1, 4, 4], [1, 4, 4]])
        patches = torch.randn(32, 3 * _first(vision, "temporal_patch_size", 1) * patch**2)
        yield {"pixel_values": patches, "image_grid_thw": grid}
        yield {"pixel_values": patches, "grid_thw": grid}
        yield {"pixel_values": patches.view(32, -1, patch, patch), "grid_thw": grid}
        yield {"hidden_states": patches, "grid_thw": grid}


def _sounds(config):
    audio = _first(config, "encoder_config audio_config", config)
    bins = _first(audio, "num_mel_bins input_feat_per_channel feature_projection_input_dim", 80)
    frames = 2 * _first(audio, "max_source_positions", 48)
    yield {"input_values": torch.randn(2, 4000), "attention_mask": _padding(4000)}
    yield {"input_values": torch.randn(2, 1, 24000)}
    yield {"input_features": torch.randn(2, 96, bins), "attention_mask": _padding(96)}
    yield {"input_features": torch.randn(2, bins, frames)}
    yield {"input_features": torch.randn(2, bins, frames), "input_features_mask": _padding(frames)}
    for width in _first(audio, "input_dim", 128), 320:
        yield {"input_features": torch.randn(2, 96, width)}
    yield {"input_values": torch.randn(2, _first(audio, "max_length", 96), bins)}


def _series(config):
    length = _first(config, "context_length", 32)
    yield {"past_values": torch.randn(2, length, _first(config, "num_input_channels", 1))}
    past = torch.randn(2, length + max(_first(config, "lags_sequence", [0])))
    times = {"past_time_features": past[..., None], "future_time_features": past[:, :4, None]}
    yield {
        "past_values": past,
        "past_observed_mask": past**0,
        "future_values": past[:, :4],
        **times,
    }
    yield {"past_values": torch.randn(2, length), "freq": torch.zeros(2, 1, dtype=torch.int64)}
    yield {"past_values": torch.randn(2, length)}


def _with_places_for(image, model, takes):
    """Text with a token in the place of each of the image's features."""
    count = getattr(model.config, "num_query_tokens", None)
    count = count or model.get_image_features(**image).pooler_output[0].shape[:-1].numel()
    tokens = torch.randint(3, 20, (2, count + 12))
    tokens[:, 2 : 2 + count] = model.config.image_token_id
    kinds = (tokens == model.config.image_token_id).long()
    given = {name: kinds for name in ("token_type_ids", "mm_token_type_ids") if name in takes}
    return {**image, **given, "input_ids": tokens, "attention_mask": torch.ones_like(tokens)}


def inputs(model):
    takes, config = inspect.signature(model.forward).parameters, model.config
    torch.manual_seed(0)
    tokens = torch.randint(3, 20, (2, 12))
    text = {"input_ids": tokens, "attention_mask": REAL.long()}
    others = {
        "decoder_input_ids": tokens[:, :5],
        "qformer_input_ids": tokens,
        "task_inputs": torch.rand(2, 77),
        "bbox": torch.zeros(2, 12, 4, dtype=torch.int64),
    }
    others = {name: value for name, value in others.items() if name in takes}
    for source in (_images, _sounds, _series):
        if source is _sounds and "input_ids" in takes:
            yield {**text, **others}
        with contextlib.suppress(Exception):  # The sizes mean something else.
            for given in source(config):
                if not all(name in takes for name in [*given][: None if source is _series else 1]):
                    continue
                if "input_ids" in takes and source is _images:
                    with contextlib.suppress(Exception):
                        yield {**_with_places_for(given, model, takes), **others}
                    yield {**given, **text, **others}
                else:
                    yield {**given, **others}
    if "inputs_embeds" in takes and hasattr(config, "hidden_size"):
        yield {"inputs_embeds": torch.randn(2, 12, config.hidden_size)}
