"""Models of transformers with random weights, trained and decoded with and without torchkeel.

Each has a published model's layers, but only a few of them, and a vocabulary cut in proportion so
that the output layer keeps its share of the time. The rows `W-...` are whole programs, beside the
same program without torchkeel.
"""

import contextlib
import copy
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import sdpa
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


def _bare_attention(
    way: sdpa.Attention,
    _: object,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    **more: Any,
) -> tuple[Tensor, None]:
    causal = mask is None and q.shape[2] > 1
    return way(q, k, v, attn_mask=mask, is_causal=causal, scale=more["scaling"]).transpose(
        1, 2
    ), None


def _repeated(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
    """With grouped heads in fp32, a GPU would store every score."""
    k, v = (tensor.repeat_interleave(q.shape[1] // k.shape[1], 1) for tensor in (k, v))
    return sdpa.plain(q, k, v, **options)


def _widened_product(x: Tensor, w: Tensor, offs: Tensor) -> Tensor:
    return torch.nn.functional.grouped_mm(x.float(), w.float(), offs=offs).to(x.dtype)


# transformers takes a name with "sdpa" or "flash" in it for one of its own.
_ATTENTIONS: dict[str, sdpa.Attention] = {
    "repeated": _repeated,
    "folded": partial(sdpa.folded, sdpa.plain),
    "in fp32": partial(sdpa.widened, sdpa.plain),
    "folded in fp32": partial(sdpa.widened, partial(sdpa.folded, sdpa.plain)),
}
_PRODUCTS = {
    f"{BARE} grouped_mm": torch.nn.functional.grouped_mm,
    f"{BARE} grouped_mm in fp32": _widened_product,
}


def _build(shape: _Shape, device: str) -> Any:
    import transformers
    from transformers.integrations.moe import ExpertsInterface

    torchkeel.transformers.register()
    for name, way in _ATTENTIONS.items():
        transformers.AttentionInterface.register(name, partial(_bare_attention, way))
        transformers.AttentionMaskInterface.register(name, transformers.masking_utils.sdpa_mask)
    for name, product in _PRODUCTS.items():
        ExpertsInterface.register(name, partial(experts, product=product))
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


def _twin(model: Any, attention: str, mixture: str | None, shares: bool = True) -> Any:
    twin = copy.deepcopy(model, {id(weight): weight for weight in model.parameters() if shares})
    twin.set_attn_implementation(attention)
    if hasattr(model.config, "num_experts"):
        twin.set_experts_implementation(mixture)
    return twin


def _rivals(
    model: Any, shape: _Shape, step: Callable[[Any], list[Tensor]], decodes: bool
) -> dict[str, Work]:
    on_gpu = model.device.type != "cpu"
    backends = {"SDPA": None} | ({"cuDNN": SDPBackend.CUDNN_ATTENTION} if on_gpu else {})
    ways = ["folded"] * decodes + ["folded in fp32" if decodes else "in fp32"] * (not on_gpu)
    plain_mixtures = ["grouped_mm"] + ["batched_mm"] * (decodes and on_gpu)  # as `generate` picks
    bare_mixtures = [*_PRODUCTS][: 1 if on_gpu else 2]

    rivals: dict[str, Work] = {OURS: _Rival(_twin(model, OURS, OURS), step, None)}
    for way in ["sdpa", *ways]:
        mixtures = plain_mixtures + bare_mixtures if shape.experts else [None]
        for (name, backend), mixture in itertools.product(backends.items(), mixtures):
            parts = name if way == "sdpa" else f"{BARE} {name} {way}", mixture
            rivals[", ".join(filter(None, parts))] = _Rival(
                _twin(model, way, mixture), step, backend
            )
    return rivals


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
    model.train(not decodes)
    answer = partial(_with_the_same_routes, {})

    def reference(dtype: torch.dtype) -> object:
        """float32 stands for float64, in which a model's gradients would not fit on a GPU."""
        if dtype == model.dtype:
            return answer(_Rival(_twin(model, "sdpa", "grouped_mm"), step, None))
        return answer(_Rival(_twin(model, "repeated", "eager", shares=False).float(), step, None))

    rivals = _rivals(model, shape, step, decodes)
    return Contest(rivals, model.dtype, reference, clock=wall_clock, answer=answer)


def _training(shape: _Shape, device: str, length: int) -> Contest:
    model = _build(shape, device)
    tokens = torch.randint(shape.vocabulary, (1, length), device=device)
    # At a rate of 0 the update takes its usual time, and leaves all rivals the same weights.
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.0, fused=True)

    def step(twin: Any) -> list[Tensor]:
        optimizer.zero_grad()
        loss = twin(tokens, labels=tokens, use_cache=False).loss
        loss.backward()
        optimizer.step()
        watched = twin.model.layers[0].parameters()
        return [loss.detach(), *(weight.grad for weight in watched if weight.dim() > 1)]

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


# The layers, width and heads of a Llama; the tokens of each of four prompts, and of each answer.
_PROGRAMS = {
    "cuda": (8, 2048, 16, 1024, 64),
    "cpu": (2, 512, 8, 1024, 16),
    "tiny": (1, 64, 4, 16, 2),
}


def _program(device: str, sizes: tuple[int, ...], step: Callable[..., Any], **how: Any) -> Contest:
    layers, width, heads, length, new = sizes
    shape = _Shape("", layers, 4 * width, width, heads, heads // 4, width // heads, 4 * width)
    model = _build(shape, device)
    tokens = torch.randint(shape.vocabulary, (4, length), device=device)
    lengths = torch.tensor([8, 6, 5, 3], device=device) * length // 8
    work = step(model, tokens, lengths, new, **how)
    rivals = {"SDPA": _twin(model, "sdpa", None), OURS: _twin(model, OURS, None)}

    def reference(dtype: torch.dtype) -> object:
        if dtype == model.dtype:
            return work(rivals["SDPA"])
        return work(_twin(model, "repeated", None, shares=False).float())

    works = {name: partial(work, twin) for name, twin in rivals.items()}
    return Contest(works, model.dtype, reference, clock=wall_clock, rounds=7)


def _generation(
    model: Any, tokens: Tensor, lengths: Tensor, new: int, cache: str, padded: bool
) -> Callable[[Any], Any]:
    """transformers compiles the steps on a GPU if the cache is static."""
    places = torch.arange(tokens.shape[1], device=tokens.device)
    real = (places < lengths[:, None]).flip(1) | (not padded)
    # Rounding would lead to other tokens, so all rivals choose by these scores.
    scores = torch.rand(len(tokens), model.config.vocab_size, device=tokens.device)
    model.eval()

    class Chooser:
        """transformers reads a processor's signature in each step, which for a function is slow."""

        def __call__(self, tokens: Tensor, logits: Tensor) -> Tensor:
            return scores

    return lambda twin: (
        twin.generate(
            tokens,
            attention_mask=real.long(),
            max_new_tokens=new,
            cache_implementation=cache,
            logits_processor=[Chooser()],
            eos_token_id=None,
            output_logits=True,
            return_dict_in_generate=True,
        ).logits
    )


def _tuning(
    model: Any, tokens: Tensor, lengths: Tensor, _: int, packed: bool
) -> Callable[[Any], Any]:
    places = torch.arange(tokens.shape[1], device=tokens.device).expand_as(tokens)
    real = places < lengths[:, None]
    inputs = {"input_ids": tokens, "attention_mask": real, "labels": tokens.where(real, -100)}
    if packed:
        row, positions = tokens[real][None], places[real][None]
        inputs = {"input_ids": row, "position_ids": positions, "labels": row}

    def step(twin: Any) -> list[Tensor]:
        twin.zero_grad()
        twin(**inputs, use_cache=False).loss.backward()
        return [weight.grad for weight in twin.model.layers[0].parameters() if weight.dim() > 1]

    return step


class _DiffusionBlock(torch.nn.Module):
    """As in DiT, the time step shifts, scales and gates both halves."""

    def __init__(self, width: int) -> None:
        super().__init__()
        linear = torch.nn.Linear
        self.time, self.qkv = linear(width, 6 * width), linear(width, 3 * width)
        self.out = linear(width, width)
        self.mlp = torch.nn.Sequential(
            linear(width, 4 * width), torch.nn.GELU(), linear(4 * width, width)
        )

    def attend(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(x).unflatten(-1, (3, -1, 64)).permute(2, 0, 3, 1, 4)
        out = torch.nn.functional.scaled_dot_product_attention(q, k, v)
        return self.out(out.transpose(1, 2).flatten(2))

    def forward(self, x: Tensor, time: Tensor) -> Tensor:
        halves = self.time(time).chunk(2, -1)
        for layer, half in zip((self.attend, self.mlp), halves, strict=True):
            shift, scale, gate = half.chunk(3, -1)
            x = x + gate * layer(torch.layer_norm(x, x.shape[-1:]) * (1 + scale) + shift)
        return x


# Each model's width and tokens, where it is large.
_UNCHANGED = {
    "BERT": (768, 512),
    "ViT": (768, 576),
    "T5": (512, 512),
    "Whisper": (384, 1500),
    "DiT": (768, 1024),
    "nn.Transformer": (512, 512),
}


def _unchanged(name: str, batch: int, width: int, length: int) -> tuple[Any, list[Any]]:
    """One layer of each of the model's kinds, and its positional arguments."""
    import transformers

    x, tokens, heads = (
        torch.randn(batch, length, width),
        torch.randint(99, (batch, length)),
        width // 64,
    )
    if name == "DiT":
        return _DiffusionBlock(width), [x, x[:, :1]]
    if name == "nn.Transformer":
        return torch.nn.Transformer(width, heads, 1, 1, 4 * width, batch_first=True), [x, x]
    side = int(length**0.5) * 16
    sizes = {"hidden_size": width, "num_attention_heads": heads, "num_hidden_layers": 1}
    halves = {"decoder_layers": 1, "decoder_attention_heads": heads, "max_source_positions": length}
    halves |= dict.fromkeys(("encoder_ffn_dim", "decoder_ffn_dim"), 4 * width)
    more, inputs = {
        "BERT": ({"intermediate_size": 4 * width}, [tokens]),
        "ViT": (
            {"intermediate_size": 4 * width, "image_size": side},
            [torch.randn(batch, 3, side, side)],
        ),
        "T5": ({"d_ff": 4 * width, "num_decoder_layers": 1}, [tokens, None, tokens]),
        "Whisper": (halves, [torch.randn(batch, 80, 2 * length), None, tokens[:, :64]]),
    }[name]
    words = {f"{kind}_token_id": 0 for kind in ("pad", "bos", "eos", "decoder_start")}
    config = transformers.AutoConfig.for_model(
        name.lower(), **sizes, **more, **words, vocab_size=99
    )
    return transformers.AutoModel.from_config(config), inputs


def _under_enable(device: str, name: str, batch: int, width: int, length: int) -> Contest:
    """Forward and backward without dropout, which torch would keep."""
    dtype = torch.float32 if device == "cpu" else torch.bfloat16
    with torch.device(device):
        model, inputs = _unchanged(name, batch, width, length)
    model.to(dtype).eval()

    def step(twin: Any, dtype: torch.dtype) -> Tensor:
        twin.zero_grad()
        out = twin(*(t.to(dtype) if t is not None and t.is_floating_point() else t for t in inputs))
        out = out if isinstance(out, Tensor) else out[0]
        out.sum().backward()
        return out.detach()

    def reference(wanted: torch.dtype) -> Tensor:
        return step(copy.deepcopy(model).to(wanted), wanted)

    rivals = {rival: partial(step, model, dtype) for rival in (OURS, "torch")}

    def within(run: Callable[..., Any], work: Work, *more: Any) -> Any:
        with torchkeel.enable() if work is rivals[OURS] else contextlib.nullcontext():
            return run(work, *more)

    answer = partial(within, lambda work: work())
    # The host's speed drifts by more than these rivals differ, so they take many short turns.
    clock = partial(within, wall_clock)
    return Contest(rivals, dtype, reference, clock=clock, rounds=30, answer=answer)


def _programs(device: str, tiny: bool) -> Iterator[Case]:
    sizes = _PROGRAMS["tiny" if tiny else device]
    llama = f"Llama, {sizes[0]} x {sizes[1]}: 4 x {sizes[3]}"
    for cache, padded in itertools.product(("dynamic", "static"), (False, True)):
        yield Case(
            f"W-generate-{cache}" + "-padded" * padded,
            f"{llama}, generate {sizes[4]}, {cache} cache" + ", padded" * padded,
            partial(_program, device, sizes, _generation, cache=cache, padded=padded),
        )
    for layout in ("padded", "packed"):
        prepare = partial(_program, device, sizes, _tuning, packed=layout == "packed")
        yield Case(f"W-train-{layout}", f"{llama}, forward and backward, {layout}", prepare)
    for name, large in _UNCHANGED.items():
        shapes = {"tiny": (1, 128, 16), "large": (1 if device == "cpu" else 16, *large)}
        for size, (batch, width, length) in [*shapes.items()][: 1 if tiny else 2]:
            yield Case(
                f"W-enable-{name}-{size}",
                f"{name} of width {width} under enable(): forward and backward, {batch} x {length}",
                partial(_under_enable, device, name, batch, width, length),
            )


def cases(device: str, tiny: bool) -> Iterator[Case]:
    length, batch, cached = _SIZES["tiny" if tiny else device]
    for number, shape in enumerate(_SHAPES[device], 1 if device == "cuda" else 3):
        if tiny:
            shape = replace(shape, name="tiny", vocabulary=64, width=64, inner=32)
        model = f"{shape.name}, {shape.layers} layer" + "s" * (shape.layers > 1)
        train = partial(_training, shape, device, length)
        yield Case(f"W{number}-train", f"{model}: training step, 1 x {length}", train)
        for padded in (False, True):
            yield Case(
                f"W{number}-decode" + "-padded" * padded,
                f"{model}: decoding step, {batch} x {cached}" + ", padded" * padded,
                partial(_decoding, shape, device, batch, cached, padded),
            )
    yield from _programs(device, tiny)
