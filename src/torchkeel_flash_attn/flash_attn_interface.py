"""This is torchkeel, standing in for FlashAttention-3's interface.

Arguments that only tune that library's kernels are accepted, and change nothing.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

import torchkeel
from torchkeel import flash_attn


def _refuse(**given: object) -> None:
    for name, value in given.items():
        if value is not None and not (isinstance(value, int) and value == 0):
            raise torchkeel.UnsupportedError(
                f"torchkeel's flash_attn_interface has no {name}. Leave it out, or install "
                "FlashAttention-3, which then takes this one's place."
            )


def _descales(q: Tensor, k: Tensor, *given: Tensor | None) -> dict[str, Any]:
    """FlashAttention-3 takes a missing scale as 1, and ignores that of a wider tensor."""
    return {
        f"{name}_descale": tensor.new_ones((), dtype=torch.float32) if scale is None else scale
        for name, tensor, scale in zip("qkv", (q, k, k), given, strict=True)
        if getattr(tensor, "itemsize", None) == 1
    }


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor | None,
    cu_seqlens_k: Tensor | None,
    max_seqlen_q: int,
    max_seqlen_k: int,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: Sequence[int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    _refuse(qv=qv, attention_chunk=attention_chunk)
    return torchkeel.attention(
        q,
        k,
        v,
        causal=causal,
        window=[None if reach < 0 else reach for reach in window_size],
        scale=softmax_scale,
        softcap=softcap,
        cu_seqlens_q=cu_seqlens_q,
        cu_seqlens_k=cu_seqlens_k,
        seqused_q=seqused_q,
        seqused_k=seqused_k,
        deterministic=deterministic,
        return_lse=return_attn_probs,
        **_descales(q, k, q_descale, k_descale, v_descale),
    )


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: Sequence[int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    scoring = softmax_scale, causal, qv, q_descale, k_descale, v_descale, window_size
    rest = (
        attention_chunk,
        softcap,
        num_splits,
        pack_gqa,
        deterministic,
        sm_margin,
        return_attn_probs,
    )
    return flash_attn_varlen_func(q, k, v, None, None, 0, 0, None, None, *scoring, *rest)


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    *,
    num_heads_q: int | None = None,
    **options: Any,
) -> Any:
    if num_heads_q is None:
        q, k, v = qkv.unbind(2)
    else:
        q, k, v = qkv.tensor_split([num_heads_q, (qkv.shape[2] + num_heads_q) // 2], 2)
    return flash_attn_func(q, k, v, softmax_scale, causal, **options)


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    qv: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    page_table: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    max_seqlen_q: int | None = None,
    rotary_seqlens: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    scheduler_metadata: Tensor | None = None,
    num_splits: int = 0,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    _refuse(qv=qv, attention_chunk=attention_chunk, rotary_seqlens=rotary_seqlens)
    if k is not None and cu_seqlens_k_new is not cu_seqlens_q:
        raise torchkeel.UnsupportedError(
            "torchkeel's flash_attn_interface adds one key for each query. Pass the tensor "
            "cu_seqlens_q as cu_seqlens_k_new too."
        )
    return flash_attn.flash_attn_with_kvcache(
        q,
        k_cache,
        v_cache,
        k,
        v,
        rotary_cos,
        rotary_sin,
        cache_seqlens,
        cache_batch_idx,
        cache_leftpad,
        page_table,
        softmax_scale,
        causal,
        window_size,
        softcap,
        rotary_interleaved,
        None,
        num_splits,
        return_softmax_lse,
        cu_seqlens_q=cu_seqlens_q,
        **_descales(q, k_cache, q_descale, k_descale, v_descale),
    )


def get_scheduler_metadata(*arguments: object, **options: object) -> None:
    """torchkeel's kernels plan their work themselves."""
