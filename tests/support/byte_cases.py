"""Tensors of 8 bits, and serving steps and grouped products to compare with their definitions."""

from dataclasses import dataclass, field

import torch

import torchkeel
from attention_cases import define, of_sequence, rotate, starts
from bounds import assert_matches, expect
from grouped_cases import MM, assert_rounded
from tensors import poison
from torchkeel.flash_attn import flash_attn_with_kvcache

FP8 = [torch.float8_e4m3fn, torch.float8_e5m2]
BYTES = [*FP8, torch.int8]


def quantised(values, dtype):
    """torch's own rounding, but saturating."""
    if dtype == torch.int8:
        return values.float().nan_to_num(0).round().clamp(-128, 127).to(dtype)
    return values.float().clamp(torch.finfo(dtype).min, torch.finfo(dtype).max).to(dtype)


def scales(*shape, device):
    """Powers of two, so that every type holds what is dequantised. Some are negative."""
    signs = torch.where(torch.rand(shape, device=device) < 0.2, -1.0, 1.0)
    return signs * 2.0 ** -torch.randint(3, 7, shape, device=device)


@dataclass
class Step:
    """Sequences that have `ends` tokens in a cache, and bring so many `queries`."""

    queries: list
    ends: list
    heads: tuple = (4, 2)
    size: int = 64
    stored: torch.dtype = None  # of the cache, if it has 8 bits
    packed: bool = True
    page_size: int = 0
    appends: bool = True
    rotary: int = 0  # pairs
    options: dict = field(default_factory=dict)

    def arguments(self, device, dtype):
        batch, (heads, kv_heads), page = len(self.ends), self.heads, self.page_size or 1
        capacity = -(-(max(self.ends) + max(self.queries) + 1) // page) * page
        rows = [sum(self.queries) + 3] if self.packed else [batch, self.queries[0]]
        given = {"q": torch.randn(*rows, heads, self.size, device=device).to(dtype)}
        for name in "kv":
            cache = torch.randn(batch, capacity, kv_heads, self.size, device=device)
            for i, end in enumerate(self.ends):
                cache[i, end:] = torch.nan
            if self.stored:
                given[f"{name}_descale"] = scale = scales(batch, kv_heads, device=device)
                cache = quantised(cache / scale[:, None, :, None], self.stored)
            given[f"{name}_cache"] = cache.to(self.stored or dtype)
            if self.appends:
                given[name] = torch.randn(*rows, kv_heads, self.size, device=device).to(dtype)
        if self.page_size:
            table = torch.randperm(batch * capacity // page, device=device)
            given["block_table"] = table.view(batch, -1)
            for name in "k_cache", "v_cache":
                pages = given[name].view(torch.uint8).unflatten(1, (-1, page)).flatten(0, 1)
                given[name] = pages[table.argsort()].view(given[name].dtype)
        if self.rotary:
            angles = torch.rand(capacity, self.rotary, device=device) * 7
            given |= {"rotary_cos": angles.cos(), "rotary_sin": angles.sin()}
        if self.packed:
            given["cu_seqlens_q"] = starts(self.queries, device, 1)
        return given | {"cache_seqlens": torch.tensor(self.ends, device=device), **self.options}

    def values(self, given, name):
        """What a cache holds, in float64, with a row for each sequence."""
        cache = given[f"{name}_cache"].double()
        if self.page_size:
            cache = cache[given["block_table"]].flatten(1, 2)
        return cache * given[f"{name}_descale"][:, None, :, None] if self.stored else cache

    def of_sequences(self, given, name):
        tensor = given[name]
        each = tensor[1:-2].split(self.queries) if self.packed else tensor.unbind()
        if not self.rotary or name == "v":
            return each
        window = max(self.options.get("window_size", [-1])) >= 0
        advances = bool(name == "k" or window or self.options.get("causal"))
        tables = given["rotary_cos"], given["rotary_sin"]
        precise = torch.float64 if name == "k" else tensor.dtype
        return [
            rotate(x.to(precise), *tables, end + advances * torch.arange(len(x)), True)
            for x, end in zip(each, self.ends, strict=True)
        ]

    def check_cache(self, given, name, before):
        after, dtype = self.values(given, name), given["q"].dtype
        for i, new in enumerate(self.of_sequences(given, name) if self.appends else ()):
            place = i, slice(self.ends[i], self.ends[i] + len(new))
            scale = given[f"{name}_descale"][i, :, None] if self.stored else 1
            new = new.double() / scale
            # Where a rotation ends close to halfway, either neighbour will do.
            slack = 1e-6 * new.abs().amax(-1, True) if self.rotary and name == "k" else 0
            low, high = (
                (quantised(x, self.stored) if self.stored else x.to(dtype)).double()
                for x in (new - slack, new + slack)
            )
            found = after[place] / scale
            assert ((low <= found) & (found <= high)).all()
            before[place] = after[place]
        torch.testing.assert_close(after, before, rtol=0, atol=0, equal_nan=True)
        return after.to(dtype)

    def check(self, device, dtype, call=flash_attn_with_kvcache, **more):
        given = self.arguments(device, dtype)
        before = {name: self.values(given, name).clone() for name in "kv"}
        poison(given["q"])
        found = call(**given, **more, return_softmax_lse=True)
        k, v = (self.check_cache(given, name, before[name]) for name in "kv")

        def exact(k, v, *queries):
            results = [
                define(q, k[i, :end], v[i, :end], **of_sequence(self.options, i))
                for i, q in enumerate(queries)
                for end in [self.ends[i] + len(q) * self.appends]
            ]
            if not self.packed:
                return [*map(torch.stack, zip(*results, strict=True))]
            spare = [define(given["q"][:n].to(k.dtype), k[0, :0], v[0, :0]) for n in (1, 2)]
            outs, lses = zip(spare[0], *results, spare[1], strict=True)
            return torch.cat(outs), torch.cat(lses, 1)

        assert_matches(found, expect(exact, k, v, *self.of_sequences(given, "q")))
        return found


def spread(scale, shape):
    """A scale for each element of an operand of grouped_mm."""
    if scale.dim() == 2 and len(shape) == 3:
        scale = scale[:, None]
    scale = scale.view(*scale.shape, *[1] * (len(shape) - scale.dim()))
    for dim, size in enumerate(shape):
        if scale.shape[dim] not in (1, size):
            scale = scale.repeat_interleave(128, dim).narrow(dim, 0, size)
    return scale.double()


@dataclass
class Product:
    sizes: list
    k: int = 260
    n: int = 150
    stored: torch.dtype = torch.float8_e4m3fn
    form: str = "blocks"  # of the scales
    along_k: bool = True  # how the weights are stored

    def arguments(self, device, dtype):
        x, w, offs = MM.inputs(self.sizes, device, spare=3, k=self.k, n=self.n)
        k, n = -(-self.k // 128), -(-self.n // 128)
        of_x, of_w = {
            "one": ((), ()),
            "groups": ((len(x),), (len(w),)),
            "columns": ((len(x), 1), (len(w), self.n)),
            "blocks": ((len(x), k), (len(w), k, n)),
        }[self.form]
        w = quantised(w * 30, self.stored)
        given = {
            "x": quantised(x * 30, dtype) if dtype in BYTES else x.to(dtype),
            "w": w.mT.contiguous().mT if self.along_k else w,
            "offs": offs,
            "w_scale": scales(*of_w, device=device),
        }
        return given | ({"x_scale": scales(*of_x, device=device)} if dtype in BYTES else {})

    @staticmethod
    def values(given, name):
        scale, tensor = given.get(f"{name}_scale"), given[name].detach()
        return tensor.double() * (1 if scale is None else spread(scale, tensor.shape))

    def check(self, given):
        """With the gradient, if x is wide enough to have one."""
        x, w, offs = self.values(given, "x"), self.values(given, "w"), given["offs"]
        leaf = given["x"].requires_grad_("x_scale" not in given)
        poison(x.new_empty(len(x), self.n, dtype=torch.bfloat16))
        found = torchkeel.grouped_mm(**given)
        pairs = [(found, x, w)]
        if leaf.requires_grad:
            grad = torch.randn_like(found)
            pairs.append((*torch.autograd.grad(found, leaf, grad), grad.double(), w.mT))
        for result, a, b in pairs:
            scale = MM.reference(a.abs(), b.abs(), offs)
            assert_rounded(result.detach(), MM.reference(a, b, offs), scale)
        return found
