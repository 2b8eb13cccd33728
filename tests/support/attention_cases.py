"""Attention by its definition, in float64, and calls to compare with it."""

import itertools
from dataclasses import dataclass, field

import torch

from tensors import poison
from torchkeel.flash_attn import flash_attn_func, flash_attn_varlen_func

# As a share of the largest value expected. Each is a few roundings of its type.
TOLERANCE = {torch.float16: 3e-3, torch.bfloat16: 2.4e-2, torch.float32: 2e-5, torch.float64: 1e-12}


def define(
    q,
    k,
    v,
    softmax_scale=None,
    causal=False,
    window_size=(-1, -1),
    softcap=0.0,
    alibi_slopes=None,
    kept=None,
):
    """One sequence, `[length, heads, head size]`. Gives the output and the log-sum-exp."""
    (queries, heads, size), keys = q.shape, len(k)
    k, v = (t.repeat_interleave(heads // t.shape[1], 1) for t in (k, v))
    scores = torch.einsum("ihd,jhd->hij", q, k) * (
        size**-0.5 if softmax_scale is None else softmax_scale
    )
    if softcap > 0:
        scores = softcap * torch.tanh(scores / softcap)
    places = torch.arange(keys - queries, keys, device=q.device)
    ahead = torch.arange(keys, device=q.device) - places[:, None]
    if alibi_slopes is not None:
        scores = scores - alibi_slopes.double()[:, None, None] * ahead.abs()
    left, right = window_size[0], 0 if causal else window_size[1]
    seen = ((ahead >= -left) | (left < 0)) & ((ahead <= right) | (right < 0))
    blind = ~seen.any(1)
    scores = scores.masked_fill(~seen & ~blind[:, None], -torch.inf)
    weights = scores.softmax(-1) * seen * (1 if kept is None else kept)
    return torch.einsum("hij,jhd->ihd", weights, v), scores.logsumexp(-1).masked_fill(
        blind, -torch.inf
    )


def of_sequence(options, index):
    slopes = options.get("alibi_slopes")
    return (
        options
        if slopes is None or slopes.dim() == 1
        else {**options, "alibi_slopes": slopes[index]}
    )


def assert_matches(found, expected, dtype):
    for index, (ours, exact) in enumerate(zip(found, expected, strict=True)):
        finite = exact[exact.isfinite()]
        largest = max(finite.abs().max().item(), 1) if finite.numel() else 1
        torch.testing.assert_close(
            ours.double(),
            exact,
            rtol=0,
            atol=TOLERANCE[dtype] * largest,
            msg=lambda text, index=index: f"result {index}: {' '.join(text.split())}",
        )


def starts(lengths, device, first=0, dtype=torch.int32):
    return torch.tensor([*itertools.accumulate(lengths, initial=first)], dtype=dtype, device=device)


@dataclass
class Call:
    """A call with gradients. Sequences make a dense batch unless `spare` is given."""

    queries: list
    keys: list
    heads: int = 4
    kv_heads: int = 2
    size: int = 64
    spare: tuple = ()  # rows before the first sequence, and after the last
    options: dict = field(default_factory=dict)

    def inputs(self, device, dtype):
        def random(lengths, heads):
            rows = [sum(lengths) + sum(self.spare)] if self.spare else [len(lengths), lengths[0]]
            return torch.randn(*rows, heads, self.size, device=device).to(dtype)

        return random(self.queries, self.heads), *(random(self.keys, self.kv_heads) for _ in "kv")

    def ours(self, q, k, v):
        poison(q)
        if not self.spare:
            return flash_attn_func(q, k, v, return_attn_probs=True, **self.options)[:2]
        ends = (starts(lengths, q.device, self.spare[0]) for lengths in (self.queries, self.keys))
        longest = max(self.queries, default=0), max(self.keys, default=0)
        return flash_attn_varlen_func(
            q, k, v, *ends, *longest, return_attn_probs=True, **self.options
        )[:2]

    def exact(self, q, k, v):
        if not self.spare:
            results = [
                define(*rows, **of_sequence(self.options, i))
                for i, rows in enumerate(zip(q, k, v, strict=True))
            ]
            return tuple(map(torch.stack, zip(*results, strict=True)))
        before, after = self.spare
        qs = q.split([before, *self.queries, after])
        ks, vs = (t.split([before, *self.keys, after]) for t in (k, v))
        results = [
            define(qs[i], ks[i], vs[i], **of_sequence(self.options, i - 1))
            if 0 < i <= len(self.keys)
            else define(qs[i], k[:0], v[:0])
            for i in range(len(qs))
        ]
        outs, lses = zip(*results, strict=True)
        return torch.cat(outs), torch.cat(lses, 1)

    def check(self, device, dtype, inputs=None):
        """Compares the output, the log-sum-exp and the gradients through both."""
        inputs = inputs or self.inputs(device, dtype)
        found = with_gradients(self.ours, inputs)
        assert_matches(found, with_gradients(self.exact, [t.double() for t in inputs]), dtype)
        return found


def with_gradients(function, inputs):
    leaves = [tensor.detach().requires_grad_() for tensor in inputs]
    outputs = function(*leaves)
    # Quarters are exact in every type, so the reference gets the very same ones.
    generator = torch.Generator().manual_seed(1)
    grads = [(torch.randint(-4, 5, t.shape, generator=generator) / 4).to(t) for t in outputs]
    for leaf in leaves:
        poison(leaf)
    return *(t.detach() for t in outputs), *torch.autograd.grad(outputs, leaves, grads)


def paginate(caches, lengths, page_size, fill=torch.nan):
    """Scatters `[batch, capacity, ...]` caches into pages. The unused is `fill`, or page -1."""
    batch, capacity = caches[0].shape[:2]
    width, device = -(-capacity // page_size), caches[0].device
    generator = torch.Generator().manual_seed(2)
    table = torch.randperm(batch * width + 2, generator=generator)[2:].view(batch, width).to(device)
    paged = [c.new_full((batch * width + 2, page_size, *c.shape[2:]), fill) for c in caches]
    for i, length in enumerate(lengths):
        rows = torch.arange(length, device=device)
        for pages, cache in zip(paged, caches, strict=True):
            pages[table[i, rows // page_size], rows % page_size] = cache[i, :length]
        table[i, -(-length // page_size) :] = -1
    return *paged, table.int()
