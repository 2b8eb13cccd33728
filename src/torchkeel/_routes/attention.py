"""scaled_dot_product_attention, and the fused form that nn.MultiheadAttention infers with."""

import math
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import is_fake
from torch.nn import functional

from .._core import modes
from ..sdpa import scaled_dot_product_attention
from .route import Route

_BACKENDS = ("flash", "mem_efficient", "math", "cudnn", "overrideable")
_IS_ENABLED = [getattr(torch._C, f"_get_{name}_sdp_enabled") for name in _BACKENDS]
# Multiplications in the scores, from which the kernels win back the cost of coming through Python.
_LEAST_CPU_WORK = 1 << 23
_LEAST_GPU_WORK = 1 << 30


def _is_small(query: Tensor, key: Tensor, *others: object) -> bool:
    if query.dim() != 4 or key.dim() != 4 or key.is_nested:
        return False
    (batch, heads, queries, size), keys = query.shape, key.shape[2]
    # A few queries take as long as 16, since the keys must be read.
    work = batch * heads * max(queries, 16) * keys * size
    return bool(work < _LEAST_CPU_WORK if query.is_cpu else queries < 128 or work < _LEAST_GPU_WORK)


def _least_gpu_work(
    query: Tensor, keys: int, mask: Tensor | None, is_causal: bool, trains: bool
) -> float:
    """From which a Hopper GPU wins. Smaller calls mostly wait for the host."""
    size, hides = query.shape[3], mask is None or mask.dtype == torch.bool
    if query.dtype == torch.float64 or size % 8 or size > (256 if mask is None else 128):
        return math.inf
    if query.dtype == torch.float32:
        wins, bits = hides and size <= 64 and (size > 32 or not trains), (30, 33)
    elif mask is None:
        is_long_causal = is_causal and query.shape[2] == keys >= 2048
        wins, bits = is_long_causal and (size <= 64 or not trains), (35, 36)
    elif hides:
        wins, bits = trains or keys >= 1024, (34, 35)
    else:
        wins, bits = mask.requires_grad if trains else size > 64, (33, 33)
        wins = wins and mask.dim() >= 2 and mask.shape[-2] > 1 and mask.stride(-1) == 1
    return 1 << bits[trains] if wins else math.inf


def _objection(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> str | None:
    if query.dim() != 4 or key.dim() != 4 or key.shape != value.shape:
        return "the shapes are not those of a fused kernel"
    if not all(is_enabled() for is_enabled in _IS_ENABLED):
        return "a backend was chosen"
    if dropout_p:
        return "dropout would drop other weights than torch's"
    if is_causal and attn_mask is not None:
        return "torch's backends differ on a mask together with is_causal"
    trains = modes.needs_gradient((query, key, value, attn_mask))
    if not query.is_cpu:
        keys = key.shape[2]
        if query.numel() * keys < _least_gpu_work(query, keys, attn_mask, is_causal, trains):
            return "torch is as fast with this mask, type and size"
    # Compiled code has no second derivative either way.
    if trains and not is_fake(query):
        options: dict[str, Any] = {"scale": scale, "enable_gqa": enable_gqa}
        choice = torch._fused_sdp_choice(query, key, value, attn_mask, 0.0, is_causal, **options)
        if choice == torch.nn.attention.SDPBackend.MATH.value:
            return "torch's math backend has a second derivative"
    if trains and (query.numel() * key.shape[2] < 8 * _LEAST_CPU_WORK or query.shape[2] < 64):
        return "torch is as fast on gradients this small"
    return "torch is as fast in float64" if query.dtype == torch.float64 else None


def _is_short(query: Tensor, *others: object) -> bool:
    return query.shape[-2] < 128 or query.numel() * query.shape[-2] < _LEAST_CPU_WORK


def _fused_objection(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    width: int,
    heads: int,
    *weights_mask_and_flags: object,
) -> str | None:
    mask, need_weights = (*weights_mask_and_flags, None, None)[4:6]
    if not query.is_cpu or mask is not None or need_weights in (None, True):
        return "torch's fused layer serves masks, weights and GPUs"
    if query.dim() != 3 or not query.is_set_to(key) or not query.is_set_to(value):
        return "it is not self-attention"
    return None if query.dtype != torch.float64 else "torch is as fast in float64"


def _fused(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    width: int,
    heads: int,
    qkv_weight: Tensor,
    qkv_bias: Tensor,
    weight: Tensor,
    bias: Tensor,
    *flags: object,
) -> tuple[Tensor, None]:
    qkv = torch.unflatten(functional.linear(query, qkv_weight, qkv_bias), -1, (3, heads, -1))
    out = scaled_dot_product_attention(*qkv.permute(2, 0, 3, 1, 4))
    return functional.linear(out.transpose(1, 2).flatten(2), weight, bias), None


_NAME = "scaled_dot_product_attention"
ROUTES = (
    Route(_NAME, _NAME, _is_small, _objection, scaled_dot_product_attention, is_composite=True),
    Route(
        "MultiheadAttention", "_native_multi_head_attention", _is_short, _fused_objection, _fused
    ),
)
