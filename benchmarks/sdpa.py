"""The ways of doing attention in plain torch. Tensors are `[batch, heads, length, head size]`."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

# Takes q, k, v and the keywords of torch's SDPA.
Attention = Callable[..., Tensor]

_GPU_BACKENDS = {
    "cuDNN": SDPBackend.CUDNN_ATTENTION,
    "torch flash": SDPBackend.FLASH_ATTENTION,
    "torch efficient": SDPBackend.EFFICIENT_ATTENTION,
    "torch math": SDPBackend.MATH,
}
_MOST_SCORES = 1 << 28  # that are stored at once, by the math backend


def plain(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
    return scaled_dot_product_attention(q, k, v, enable_gqa=q.shape[1] != k.shape[1], **options)


def _on(backend: SDPBackend, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
    with sdpa_kernel(backend):
        return plain(q, k, v, **options)


def _by_hand(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    is_causal: bool,
    dropout_p: float,
    attn_mask: Tensor | None = None,
) -> Tensor:
    assert not is_causal
    assert not dropout_p
    scores = (q * q.shape[-1] ** -0.5) @ k.mT
    return (scores if attn_mask is None else scores + attn_mask).softmax(-1) @ v


def folded(attention: Attention, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
    """A lone query's heads become queries of their KV head, which is then read once."""
    return attention(q.reshape(*k.shape[:2], -1, q.shape[-1]), k, v, **options).reshape(q.shape)


def widened(attention: Attention, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
    return attention(q.float(), k.float(), v.float(), **options).to(q.dtype)


def ungrouped(attention: Attention, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
    """For a backend without grouped heads: a view repeats each KV head, or in training a copy."""
    by_group = q.reshape(-1, q.shape[1] // k.shape[1], *q.shape[2:])
    k, v = (t.flatten(0, 1)[:, None].expand(-1, by_group.shape[1], -1, -1) for t in (k, v))
    if q.requires_grad:
        k, v = k.contiguous(), v.contiguous()
    mask = options.get("attn_mask")
    if type(mask) is Tensor and len(mask) > 1:
        options["attn_mask"] = mask.repeat_interleave(len(k) // len(mask), 0)
    return attention(by_group, k, v, **options).reshape(q.shape)


def peers(q: Tensor, k: Tensor, device: str) -> dict[str, Attention]:
    """Each way that could be the fastest for these inputs. A lone query is not causal."""
    is_grouped, is_lone = q.shape[1] != k.shape[1], q.shape[2] == 1
    kernels: dict[str, Attention] = {"torch SDPA": plain}
    if device != "cpu":
        kernels = {name: partial(_on, backend) for name, backend in _GPU_BACKENDS.items()}
        if q.shape[:3].numel() * k.shape[2] > _MOST_SCORES:
            del kernels["torch math"]
    found = dict(kernels)
    if is_grouped and "torch efficient" in found:
        found["torch efficient"] = partial(ungrouped, found["torch efficient"])
    if is_lone:
        found.pop("torch math", None)  # it would copy the cache for each query head
        for name, kernel in (kernels | {"matmul and softmax": _by_hand}).items():
            found[f"{name}, folded"] = partial(folded, kernel)
    if device == "cpu" and q.element_size() == 2:
        found |= {f"{name}, in fp32": partial(widened, way) for name, way in found.items()}
    return found


def in_pieces(
    inputs: list[Tensor],
    seen: Callable[[slice], Tensor | None],
    grad: Tensor | None,
    dtype: torch.dtype,
) -> list[Tensor]:
    """The output in `dtype` or, given its gradient, those of q, k, v and any bias.

    It takes up to 8 heads of one KV head and some of their queries at a time, since a GPU stores
    their scores, and the keys for each head. `seen` gives the mask of those queries.
    """
    q, k, v = inputs[:3]
    group, (batch, _, queries, _), keys = q.shape[1] // k.shape[1], q.shape, k.shape[2]
    heads = max(n for n in range(1, 9) if group % n == 0)
    step = max(1, min(1024, _MOST_SCORES // (batch * heads * keys)))
    shapes = [(*q.shape[:3], v.shape[3])] if grad is None else [tensor.shape for tensor in inputs]
    results = [q.new_zeros(shape, dtype=torch.float64) for shape in shapes]
    for first in range(0, queries, step):
        rows, columns = slice(first, first + step), slice(None)
        if (mask := seen(rows)) is not None:
            used = mask.flatten(0, -2).any(0).nonzero()
            columns = slice(int(used[0]), int(used[-1]) + 1)
            mask = mask[..., columns]
        for head in range(0, q.shape[1], heads):
            of_q = slice(None), slice(head, head + heads), rows
            of_k = slice(None), slice(head // group, head // group + 1), columns
            places = (of_q, of_k, of_k, (*of_q, columns))[: len(inputs)]
            parts = [
                t[at].to(dtype).requires_grad_(grad is not None)
                for t, at in zip(inputs, places, strict=True)
            ]
            shared = (part.expand(-1, heads, -1, -1) for part in parts[1:3])
            out = plain(parts[0], *shared, attn_mask=parts[3] if parts[3:] else mask)
            found = [out] if grad is None else torch.autograd.grad(out, parts, grad[of_q].to(dtype))
            for result, where, part in zip(results, places, found, strict=False):
                result[where] += part
    return results


def exact(q: Tensor, k: Tensor, v: Tensor, causal: bool, grad: Tensor | None) -> list[Tensor]:
    places = torch.arange(k.shape[2], device=q.device)
    return in_pieces(
        [q, k, v],
        lambda rows: places <= places[rows, None] if causal else None,
        grad,
        torch.float64,
    )
