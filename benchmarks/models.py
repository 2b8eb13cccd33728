"""Models of transformers with random weights, trained and decoded with and without torchkeel.

Each has a published model's layers, but only a few of them, and a vocabulary cut in proportion so
that the output layer keeps its share of the time.
"""

import contextlib
import copy
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from case import Case, Contest
from results import BARE, OURS
from timing import Work, wall_clock
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

import torchkeel
from torchkeel.transformers._experts import experts


@dataclass(frozen=True)
class _Shape:
    name: str
    layers: int
    vocabulary: int
    width: int
    heads: int
    kv_heads: int
    head_size: int
    inner: int
    experts: int = 0  # of which a token takes 8


_SHAPES = {
    "cuda": (
        _Shape("Llama 3 8B", 4, 16000, 4096, 32, 8, 128, 14336),
        _Shape("Qwen3 30B-A3B", 4, 12672, 2048, 32, 4, 128, 768, experts=128),
    ),
    "cpu": (
        _Shape("Llama 3.2 1B", 1, 8000, 2048, 32, 8, 64, 8192),
        _Shape("Granite 3 1B-A400M", 1, 2048, 1024, 16, 8, 64, 512, experts=32),
    ),
}
# The length that is trained on, and the batch and the cached length that are decoded.
_SIZES = {"cuda": (8192, 16, 8192), "cpu": (512, 4, 4096), "tiny": (32, 2, 32)}


def _build(shape: _Shape, device: str) -> Any:
    import transformers
    from transformers.integrations.moe import ExpertsInterface

    torchkeel.transformers.register()
    ExpertsInterface.register(BARE, partial(experts, product=torch.nn.functional.grouped_mm))
    mixture = {
        "num_experts": shape.experts,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": shape.inner,
        "norm_topk_prob": True,
    }
    config = transformers.AutoConfig.for_model(
        "qwen3_moe" if shape.experts else "llama",
        num_hidden_layers=shape.layers,
        vocab_size=shape.vocabulary,
        hidden_size=shape.width,
        num_attention_heads=shape.heads,
        num_key_value_heads=shape.kv_heads,
        head_dim=shape.head_size,
        **(mixture if shape.experts else {"intermediate_size": shape.inner}),
    )
    with torch.device(device):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)


@dataclass(frozen=True)
class _Rival:
    """Does the step on a twin of the model, which shares its weights."""

    model: Any
    step: Callable[[Any], list[Tensor]]
    backend: SDPBackend | None

    def __call__(self) -> list[Tensor]:
        with contextlib.nullcontext() if self.backend is None else sdpa_kernel(self.backend):
            return self.step(self.model)


def _rivals(
    model: Any, shape: _Shape, step: Callable[[Any], list[Tensor]], decodes: bool
) -> dict[str, Work]:
    def rival(attention: str, mixture: str | None, backend: SDPBackend | None = None) -> _Rival:
        twin = copy.deepcopy(model, {id(weight): weight for weight in model.parameters()})
        twin.set_attn_implementation(attention)
        if shape.experts:
            twin.set_experts_implementation(mixture)
        return _Rival(twin.train(not decodes), step, backend)

    on_gpu = model.device.type != "cpu"
    backends = {"SDPA": None} | ({"cuDNN": SDPBackend.CUDNN_ATTENTION} if on_gpu else {})
    mixtures: dict[str, str | None] = {"": None}
    if shape.experts:
        mixtures = {", grouped_mm": "grouped_mm", f", {BARE}": BARE}
        if decodes and on_gpu:  # what `generate` switches to
            mixtures[", batched_mm"] = "batched_mm"
    return {OURS: rival(OURS, OURS)} | {
        name + suffix: rival("sdpa", mixture, backend)
        for name, backend in backends.items()
        for suffix, mixture in mixtures.items()
    }


def _with_the_same_routes(routes: dict[int, Tensor], rival: Any) -> list[Tensor]:
    """Rounding sends some tokens to other experts, so for an answer all take the first's routes."""

    def route(layer: int, module: object, inputs: object, outputs: Any) -> tuple[Tensor, ...]:
        logits, weights, chosen = outputs
        chosen = routes.setdefault(layer, chosen)
        return logits, logits.gather(1, chosen).float().softmax(1).to(weights.dtype), chosen

    with contextlib.ExitStack() as hooks:
        for index, layer in enumerate(rival.model.model.layers):
            if hasattr(layer.mlp, "gate"):
                hooks.enter_context(layer.mlp.gate.register_forward_hook(partial(route, index)))
        return rival()


def _contest(model: Any, shape: _Shape, step: Callable[[Any], Any], decodes: bool) -> Contest:
    return Contest(
        _rivals(model, shape, step, decodes),
        clock=wall_clock,
        answer=partial(_with_the_same_routes, {}),
        tolerance=5e-2,  # bf16's rounding, through every layer and back
    )


def _training(shape: _Shape, device: str, length: int) -> Contest:
    model = _build(shape, device)
    tokens = torch.randint(shape.vocabulary, (1, length), device=device)
    # At a rate of 0 the update takes its usual time, and leaves all rivals the same weights.
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.0, fused=True)
    first = model.model.layers[0]
    watched = [weight for weight in first.parameters() if weight.dim() > 1]

    def step(twin: Any) -> list[Tensor]:
        optimizer.zero_grad()
        loss = twin(tokens, labels=tokens, use_cache=False).loss
        loss.backward()
        optimizer.step()
        return [loss.detach(), *(weight.grad for weight in watched)]

    return _contest(model, shape, step, decodes=False)


def _decoding(shape: _Shape, device: str, batch: int, length: int, padded: bool) -> Contest:
    """The same step each time, which spares cuDNN the new plan that each new length needs."""
    import transformers

    model = _build(shape, device)
    cache = transformers.DynamicCache(config=model.config)
    for layer in range(shape.layers):
        sizes = 2, batch, shape.kv_heads, length - 1, shape.head_size
        cache.update(*torch.randn(sizes, dtype=model.dtype, device=device), layer)
    padding = torch.arange(batch, device=device)[:, None] * (length // (2 * batch)) * padded
    inputs = {
        "input_ids": torch.randint(shape.vocabulary, (batch, 1), device=device),
        "attention_mask": (torch.arange(length, device=device) >= padding).long(),
        "position_ids": length - 1 - padding,
    }

    @torch.no_grad()
    def step(twin: Any) -> list[Tensor]:
        unchanged = copy.copy(cache)
        unchanged.layers = [*map(copy.copy, cache.layers)]
        return [twin(**inputs, past_key_values=unchanged).logits]

    return _contest(model, shape, step, decodes=True)


def cases(device: str, tiny: bool) -> Iterator[Case]:
    length, batch, cached = _SIZES["tiny" if tiny else device]
    for number, shape in enumerate(_SHAPES[device], 1 if device == "cuda" else 3):
        if tiny:
            shape = replace(shape, name="tiny", vocabulary=64, width=64, inner=32)
        model = f"{shape.name}, {shape.layers} layer" + "s" * (shape.layers > 1)
        train = partial(_training, shape, device, length)
        yield Case(f"M{number}-train", f"{model}: training step, 1 x {length}", train)
        for padded in (False, True):
            yield Case(
                f"M{number}-decode" + "-padded" * padded,
                f"{model}: decoding step, {batch} x {cached}" + ", padded" * padded,
                partial(_decoding, shape, device, batch, cached, padded),
            )
