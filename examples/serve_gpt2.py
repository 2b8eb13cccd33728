"""Serves a pretrained GPT-2 from a paged cache, with continuous batching.

    python examples/serve_gpt2.py "The capital of France is" "Once upon a time" [--cache e4m3]
    python examples/serve_gpt2.py --perplexity TEXT_FILE

Each step has one call of attention for a layer, in which some requests prefill and others decode.
"""

import argparse
import collections
import itertools
from dataclasses import dataclass, field
from pathlib import Path

import torch
import transformers
from torch import Tensor

from torchkeel.flash_attn import flash_attn_with_kvcache

CACHES = {"e4m3": torch.float8_e4m3fn, "e5m2": torch.float8_e5m2, "int8": torch.int8}
PAGE_SIZE = 16
# Its keys and values set the scales of a cache of 8 bits.
CALIBRATION = (
    "In 1854, a physician marked each case of cholera on a map of London, and found that most lay "
    "near one pump. The council removed its handle. 'Why should we believe him?' they had asked."
)


@dataclass
class Request:
    tokens: list[int]
    length: int  # at which it is finished
    cached: int = 0  # how many of its tokens are in its pages
    pages: list[int] = field(default_factory=list)


@torch.no_grad()
def calibrated(model: torch.nn.Module, tokens: list[int], dtype: torch.dtype) -> Tensor:
    """Scales `[layers, 2, heads]`, with room for values half as large again as any in `tokens`."""
    layers = model(torch.tensor([tokens], device=model.device)).past_key_values.layers
    peaks = torch.stack([torch.cat([layer.keys, layer.values]) for layer in layers]).abs()
    largest = (torch.finfo if dtype.is_floating_point else torch.iinfo)(dtype).max
    return peaks.amax((3, 4)).float() * 1.5 / largest


class Server:
    def __init__(
        self,
        model: torch.nn.Module,
        pages: int = 128,
        budget: int = 256,
        cache: torch.dtype | None = None,
        scales: Tensor | None = None,
    ) -> None:
        """A step takes up to `budget` tokens. A `cache` of 8 bits needs `scales`."""
        self.model, self.budget, self.scales, self.free = model, budget, scales, [*range(pages)]
        config = model.config
        shape = config.n_layer, 2, pages, PAGE_SIZE, config.n_head, config.n_embd // config.n_head
        self.cache = torch.empty(shape, dtype=cache or model.dtype, device=model.device)

    def admit(self, request: Request) -> bool:
        """Gives it all the pages that it can come to need, if so many are free."""
        if request.length > self.model.config.n_positions:
            raise ValueError(f"GPT-2 takes {self.model.config.n_positions} tokens. Ask for fewer.")
        needed = -(-request.length // PAGE_SIZE)
        if needed > self.cache.shape[2]:
            raise ValueError(f"a request needs {needed} pages. Give the server more.")
        if needed <= len(self.free):
            request.pages, self.free = self.free[:needed], self.free[needed:]
        return bool(request.pages)

    @torch.no_grad()
    def step(self, batch: list[Request], counts: list[int]) -> tuple[Tensor, ...]:
        """The last layer's states of the next `counts` tokens of each request."""

        def tensor(values: object) -> Tensor:
            return torch.tensor(values, dtype=torch.int64, device=self.model.device)

        spans = [range(r.cached, r.cached + count) for r, count in zip(batch, counts, strict=True)]
        width = max(len(r.pages) for r in batch)
        layout = {
            "cu_seqlens_q": tensor([0, *itertools.accumulate(counts)]),
            "cache_seqlens": tensor([r.cached for r in batch]),
            "block_table": tensor([r.pages + [-1] * (width - len(r.pages)) for r in batch]),
        }
        body = self.model.transformer
        x = body.wte(
            tensor([r.tokens[i] for r, span in zip(batch, spans, strict=True) for i in span])
        )
        x = x + body.wpe(tensor([*itertools.chain(*spans)]))
        for i, block in enumerate(body.h):
            q, k, v = block.attn.c_attn(block.ln_1(x)).view(-1, 3, *self.cache.shape[-2:]).unbind(1)
            if self.scales is not None:
                layout["k_descale"], layout["v_descale"] = self.scales[i]
            out = flash_attn_with_kvcache(q, *self.cache[i], k, v, causal=True, **layout)
            x = x + block.attn.c_proj(out.flatten(1))
            x = x + block.mlp(block.ln_2(x))
        for request, span in zip(batch, spans, strict=True):
            request.cached = span.stop
        return body.ln_f(x).split(counts)

    @torch.no_grad()
    def generate(self, prompts: list[list[int]], new_tokens: int) -> list[list[int]]:
        """Each prompt, and its likeliest next tokens. A request starts once pages are free."""
        requests = [Request([*prompt], len(prompt) + new_tokens) for prompt in prompts]
        waiting, running = collections.deque(requests if new_tokens > 0 else ()), []
        while waiting or running:
            while waiting and self.admit(waiting[0]):
                running.append(waiting.popleft())
            # The oldest go first. One that the budget doesn't reach is idle in this step.
            counts: list[int] = []
            for request in running:
                counts.append(min(len(request.tokens) - request.cached, self.budget - sum(counts)))
            for request, states in zip(running[:], self.step(running, counts), strict=True):
                if request.cached == len(request.tokens):
                    request.tokens.append(int(self.model.lm_head(states[-1]).argmax()))
                if len(request.tokens) == request.length:
                    running.remove(request)
                    self.free += request.pages
        return [request.tokens for request in requests]

    @torch.no_grad()
    def perplexity(self, tokens: list[int]) -> float:
        """Over windows of the model's whole context, which don't overlap."""
        losses, window = [], self.model.config.n_positions
        for first in range(0, len(tokens) - 1, window):
            part = tokens[first : first + window]
            self.admit(request := Request(part, len(part)))
            logits = self.model.lm_head(self.step([request], [len(part)])[0][:-1]).float()
            following = torch.tensor(part[1:], device=logits.device)
            losses.append(torch.nn.functional.cross_entropy(logits, following, reduction="none"))
            self.free += request.pages
        return float(torch.cat(losses).mean().exp())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("prompts", nargs="*", default=["The capital of France is"])
    parser.add_argument("--model", default="openai-community/gpt2")
    parser.add_argument("--dtype", default="float16", choices=["float16", "bfloat16", "float32"])
    parser.add_argument("--cache", choices=CACHES, help="store it in 8 bits")
    parser.add_argument("--new-tokens", type=int, default=20)
    parser.add_argument("--perplexity", type=Path, help="score this UTF-8 text with each cache")
    options = parser.parse_args()

    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    model = transformers.GPT2LMHeadModel.from_pretrained(options.model, dtype=options.dtype)
    model.to("cuda" if torch.cuda.is_available() else "cpu")

    def server(name: str | None) -> Server:
        dtype = CACHES.get(name or "")
        scales = dtype and calibrated(model, tokenizer.encode(CALIBRATION), dtype)
        return Server(model, cache=dtype, scales=scales)

    if options.perplexity:
        tokens = tokenizer.encode(options.perplexity.read_text("utf-8-sig"), verbose=False)
        if len(tokens) < 2:
            parser.error(f"{options.perplexity} has fewer than two tokens.")
        for name in None, *CACHES:
            print(f"{name or options.dtype}: {server(name).perplexity(tokens):.3f}")
        return
    prompts = [tokenizer.encode(text) or [tokenizer.bos_token_id] for text in options.prompts]
    for tokens in server(options.cache).generate(prompts, options.new_tokens):
        print(tokenizer.decode(tokens))


if __name__ == "__main__":
    main()
