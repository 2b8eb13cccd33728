"""Calls of `torchkeel.attention` with masks, a bias, sinks and unused rows, and their meaning."""

import itertools
from dataclasses import dataclass, field

import torch
from torch.nn import functional

import torchkeel
from attention_cases import define, starts, with_gradients
from bounds import Expected, assert_matches, expect
from tensors import poison


@dataclass
class Masked:
    """Sequences make a dense batch unless `packed`. `dense` is what `mask` stands for."""

    queries: list
    keys: list
    heads: int = 4
    kv_heads: int = 2
    size: int = 32
    value_size: int = 0  # where it differs
    packed: bool = False
    used_q: list | None = None
    used_k: list | None = None
    mask: object = None
    dense: torch.Tensor | None = None
    bias: torch.Tensor | None = None
    sinks: torch.Tensor | None = None
    options: dict = field(default_factory=dict)
    kept: torch.Tensor | None = None  # what dropout multiplies each weight by

    @property
    def pairs(self):
        return len(self.queries), self.heads, max(self.queries), max(self.keys)

    def inputs(self, device, dtype):
        """The rows that don't count hold NaN."""

        def random(lengths, used, heads, size):
            parts = [torch.randn(length, heads, size) for length in lengths]
            for part, count in zip(parts, used or lengths, strict=True):
                part[count:] = torch.nan
            return (torch.cat if self.packed else torch.stack)(parts).to(device, dtype)

        return (
            random(self.queries, self.used_q, self.heads, self.size),
            random(self.keys, self.used_k, self.kv_heads, self.size),
            random(self.keys, self.used_k, self.kv_heads, self.value_size or self.size),
        )

    def learnt(self):
        return {name: t for name in ("bias", "sinks") if (t := getattr(self, name)) is not None}

    def ours(self, q, k, v, *learnt):
        given = {"mask": self.mask, **dict(zip(self.learnt(), learnt, strict=True))}
        for side, lengths, used in ("q", self.queries, self.used_q), ("k", self.keys, self.used_k):
            if self.packed:
                given[f"cu_seqlens_{side}"] = starts(lengths, q.device)
            if used is not None:
                given[f"seqused_{side}"] = torch.tensor(used, device=q.device)
        poison(q)
        return torchkeel.attention(q, k, v, return_lse=True, **given, **self.options)

    def exact(self, q, k, v, *learnt):
        """`learnt` are expanded, so that each term of their gradients is known."""
        left, right = self.options.get("window") or (None, None)
        options = {
            "softmax_scale": self.options.get("scale"),
            "causal": self.options.get("causal", False),
            "window_size": [-1 if limit is None else limit for limit in (left, right)],
            "softcap": self.options.get("softcap", 0.0),
        }
        dense = self.mask if self.dense is None else self.dense
        each = {"kept": self.kept, "mask": None if dense is None else dense.expand(self.pairs)}
        each |= dict(zip(self.learnt(), learnt, strict=True))
        if self.packed:
            q, k, v = q.split(self.queries), k.split(self.keys), v.split(self.keys)
        outs, lses = [], []
        lengths = zip(self.used_q or self.queries, self.used_k or self.keys, strict=True)
        for i, (n, m) in enumerate(lengths):
            own = {
                name: t[i, :, :n] if name == "sinks" else t[i, :, :n, :m]
                for name, t in each.items()
                if t is not None
            }
            out, lse = define(q[i][:n], k[i][:m], v[i][:m], **options, **own)
            outs.append(functional.pad(out, (0, 0, 0, 0, 0, self.queries[i] - n)))
            lses.append(functional.pad(lse, (0, self.queries[i] - n), value=-torch.inf))
        return (
            (torch.cat(outs), torch.cat(lses, 1))
            if self.packed
            else (torch.stack(outs), torch.stack(lses))
        )

    def check(self, device, dtype, inputs=None):
        """Compares the output and the log-sum-exp, with and without gradients, and those too."""
        inputs, learnt = inputs or self.inputs(device, dtype), self.learnt()
        precise = torch.promote_types(dtype, torch.float32)
        expanded = [
            (t.expand(self.pairs) if name == "bias" else t[:, None].expand(self.pairs[:3])).to(
                precise
            )
            for name, t in learnt.items()
        ]
        expected = expect(lambda *t: with_gradients(self.exact, t), *inputs, *expanded)
        for i, (name, given) in zip(itertools.count(5), learnt.items()):
            expected[i] = _summed(
                expected[i], given, given.shape if name == "bias" else (self.heads, 1)
            )
        found = with_gradients(self.ours, [*inputs, *learnt.values()])
        assert_matches(found, expected)
        assert_matches(self.ours(*inputs, *learnt.values()), expected[:2])
        return found


def _summed(terms, given, shape):
    """What to expect of the gradient of a tensor that was broadcast from `shape`.

    A sum's error in torch may be small by chance, so it is told from those of the terms. Within a
    query they share a cause, and add up. Between queries they are independent, and two standard
    deviations stand for their sum.
    """
    error = terms.error.abs()
    if error.dim() == 4 and shape[-1:] in ((), (1,)):
        error = error.sum(3, True)
    exact = terms.exact.sum_to_size(shape)
    spread = 1 if exact.numel() == terms.exact.numel() else 2
    error = spread * error.square().sum_to_size(shape).sqrt()
    # The result is rounded once more where it has a narrower type than its terms.
    error = error + exact.abs() * torch.finfo(given.dtype).eps / 4
    return Expected(exact.view(given.shape), error.view(given.shape), terms.dtype)


def documents(lengths, device="cpu"):
    """A rule in which each token sees the earlier ones of its own document."""
    number = torch.arange(len(lengths)).repeat_interleave(torch.tensor(lengths)).to(device)
    return lambda b, h, q, k: (number[q] == number[k]) & (q >= k)


def dense_of(rule, batch, heads, queries, keys, device="cpu"):
    """For a rule that is made of operations on single elements."""
    shape = batch or 1, heads or 1, queries, keys
    grid = torch.meshgrid(*(torch.arange(n, device=device) for n in shape), indexing="ij")
    return rule(*grid).expand(shape)
