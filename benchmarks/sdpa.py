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


def _by_hand(q: Tensor, k: Tensor, v: Tensor, is_causal: bool, dropout_p: float) -> Tensor:
    assert not is_causal
    assert not dropout_p
    return ((q * q.shape[-1] ** -0.5) @ k.mT).softmax(-1) @ v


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
    return attention(by_group, k, v, **options).reshape(q.shape)


def peers(q: Tensor, k: Tensor, device: str) -> dict[str, Attention]:
    """Each way that could be the fastest for these inputs. A lone query has no mask."""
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


def exact(q: Tensor, k: Tensor, v: Tensor, causal: bool, grad: Tensor | None) -> list[Tensor]:
    """The output in float64 or, given its gradient, the three gradients.

    It takes one KV head and some of its queries at a time, since a GPU stores their scores.
    """
    group, (batch, _, queries, _), keys = q.shape[1] // k.shape[1], q.shape, k.shape[2]
    step = max(1, min(1024, _MOST_SCORES // (batch * group * keys)))
    shapes = [q] if grad is None else [q, k, v]
    results = [torch.zeros_like(tensor, dtype=torch.float64) for tensor in shapes]
    places = torch.arange(keys, device=q.device)
    for head in range(k.shape[1]):
        for first in range(0, queries, step):
            rows, seen = slice(first, first + step), slice(first + step if causal else keys)
            of_q = slice(None), slice(head * group, (head + 1) * group), rows
            of_k = slice(None), slice(head, head + 1), seen
            parts = [
                t.double().requires_grad_(grad is not None) for t in (q[of_q], k[of_k], v[of_k])
            ]
            out = plain(*parts, attn_mask=places[seen] <= places[rows, None] if causal else None)
            found = [out] if grad is None else torch.autograd.grad(out, parts, grad[of_q].double())
            for result, where, part in zip(results, (of_q, of_k, of_k), found, strict=False):
                result[where] += part
    return results
