"""Attention by its definition, and calls to compare with it."""

import itertools
from dataclasses import dataclass, field

import torch
from torch.nn import functional

from bounds import assert_matches, expect
from tensors import poison
from torchkeel.flash_attn import flash_attn_func, flash_attn_varlen_func


class _Fused(torch.autograd.Function):
    """`softmax(scores) @ v` in torch's float32 ops, rounded where its fused kernels round."""

    @staticmethod
    def forward(ctx, scores, v, factors, dtype):
        peaks = scores.amax(-1, True) if scores.shape[-1] else scores.sum(-1, True)
        weights = (scores - peaks).exp()
        sums = weights.sum(-1, True).clamp(min=1)
        out = ((weights * factors).to(dtype).float() @ v / sums).to(dtype).float()
        ctx.save_for_backward(weights / sums, v, factors, out)
        ctx.dtype = dtype
        return out

    @staticmethod
    def backward(ctx, grad):
        weights, v, factors, out = ctx.saved_tensors
        of_scores = weights * (grad @ v.mT * factors - (grad * out).sum(-1, True))
        return of_scores, (weights * factors).to(ctx.dtype).float().mT @ grad, None, None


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
    mask=None,
    bias=None,
    sinks=None,
):
    """One sequence, `[length, heads, head size]`. Gives the output and the log-sum-exp.

    `mask` and `bias` are `[heads, queries, keys]`, and `sinks` is `[heads, queries]`.

    In float64 this is the definition. In another type it has the error of torch's fused kernels,
    which lack most of these options; test_attention_accuracy.py compares with those themselves.
    """
    (queries, heads, size), keys, dtype = q.shape, len(k), q.dtype
    q, k, v = (t.to(torch.promote_types(dtype, torch.float32)) for t in (q, k, v))
    k, v = (t.repeat_interleave(heads // t.shape[1], 1) for t in (k, v))
    scale = size**-0.5 if softmax_scale is None else softmax_scale
    scores = torch.einsum("ihd,jhd->hij", q, k) * scale
    if scores.requires_grad:
        scores.register_hook(lambda grad: grad.to(dtype).to(grad.dtype))
    if softcap > 0:
        scores = softcap * torch.tanh(scores / softcap)
    places = torch.arange(keys - queries, keys, device=q.device)
    ahead = torch.arange(keys, device=q.device) - places[:, None]
    if alibi_slopes is not None:
        scores = scores - alibi_slopes.to(q.dtype)[:, None, None] * ahead.abs()
    left, right = window_size[0], 0 if causal else window_size[1]
    seen = ((ahead >= -left) | (left < 0)) & ((ahead <= right) | (right < 0))
    seen = seen.expand_as(scores) if mask is None else seen & mask
    if bias is not None:
        seen = seen & (bias != -torch.inf)
        scores = scores + bias.masked_fill(~seen, 0).to(q.dtype)
    factors, v = (seen if kept is None else seen * kept).to(q.dtype), v.transpose(0, 1)
    if sinks is not None:  # one more key, whose value is 0
        scores = torch.cat([scores, sinks[..., None].to(q.dtype)], 2)
        seen, factors = (functional.pad(t, (0, 1), value=1) for t in (seen, factors))
        v = functional.pad(v, (0, 0, 0, 1))
    blind = ~seen.any(2)
    scores = scores.masked_fill(~seen & ~blind[..., None], -torch.inf)
    if dtype == torch.float64:
        out = scores.softmax(-1) * factors @ v
    else:
        out = _Fused.apply(scores, v, factors, dtype).to(dtype)
    return out.transpose(0, 1), scores.logsumexp(-1).masked_fill(blind, -torch.inf)


def of_sequence(options, index):
    slopes = options.get("alibi_slopes")
    return (
        options
        if slopes is None or slopes.dim() == 1
        else {**options, "alibi_slopes": slopes[index]}
    )


def over_cache(q, k, v, ends, begins=None, **options):
    """What to expect of a batch whose keys end at `ends`."""

    def batch(q, k, v):
        results = [
            define(
                q[i],
                *(t[i, begins[i] if begins else 0 : end] for t in (k, v)),
                **of_sequence(options, i),
            )
            for i, end in enumerate(ends)
        ]
        return [*map(torch.stack, zip(*results, strict=True))]

    return expect(batch, q, k, v)


def rotate(x, cos, sin, positions, interleaved):
    """As complex numbers. `x` is `[tokens, heads, head size]`."""
    pairs = cos.shape[1]
    real, imaginary = (
        (slice(0, 2 * pairs, 2), slice(1, 2 * pairs, 2))
        if interleaved
        else (slice(pairs), slice(pairs, 2 * pairs))
    )
    y = x.to(torch.float64, copy=True)
    turned = (
        torch.complex(y[..., real], y[..., imaginary])
        * torch.complex(cos.double(), sin.double())[positions, None]
    )
    y[..., real], y[..., imaginary] = turned.real, turned.imag
    return y.to(x.dtype)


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
    value_size: int = 0  # where it differs

    def inputs(self, device, dtype):
        def random(lengths, heads, size=self.size):
            rows = [sum(lengths) + sum(self.spare)] if self.spare else [len(lengths), lengths[0]]
            return torch.randn(*rows, heads, size, device=device).to(dtype)

        q, k = random(self.queries, self.heads), random(self.keys, self.kv_heads)
        return q, k, random(self.keys, self.kv_heads, self.value_size or self.size)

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
        assert_matches(found, expect(lambda *t: with_gradients(self.exact, t), *inputs))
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
