"""torchkeel's flash-attn functions, and the private halves of them that ring attention calls."""

import torch
from torch import Tensor

from torchkeel import UnsupportedError
from torchkeel._ops.attention import calls
from torchkeel._ops.attention.operators import Extras
from torchkeel.flash_attn import *  # noqa: F403

_Forward = tuple[Tensor, Tensor, None, Tensor]


def maybe_contiguous(x: Tensor | None) -> Tensor | None:
    return x if x is None or x.stride(-1) == 1 else x.contiguous()


def _flash_attn_varlen_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor | None,
    cu_seqlens_k: Tensor | None,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size_left: int = -1,
    window_size_right: int = -1,
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    return_softmax: bool = False,
    block_table: Tensor | None = None,
    leftpad_k: Tensor | None = None,
    seqused_k: Tensor | None = None,
    zero_tensors: bool = False,
) -> _Forward:
    """The output, the log-sum-exp, None for the weights, and dropout's state."""
    if leftpad_k is not None:
        raise UnsupportedError(
            "torchkeel's flash_attn has no leftpad_k here. Use flash_attn_with_kvcache."
        )
    inputs = q, k, v, cu_seqlens_q, cu_seqlens_k, block_table, alibi_slopes
    scoring = softmax_scale, softcap, window_size_left, 0 if causal else window_size_right
    more = Extras(seqused_k=seqused_k)
    out, lse, seed = calls.forward_of_a_part(inputs, float(dropout_p), scoring, more)
    return out, lse, None, q.new_empty(2, dtype=torch.int64) if seed is None else seed.repeat(2)


def _flash_attn_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    alibi_slopes: Tensor | None,
    return_softmax: bool,
) -> _Forward:
    scoring = softmax_scale, causal, window_size_left, window_size_right, softcap, alibi_slopes
    return _flash_attn_varlen_forward(q, k, v, None, None, 0, 0, dropout_p, *scoring)


def _flash_attn_varlen_backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    softmax_lse: Tensor,
    dq: Tensor | None,
    dk: Tensor | None,
    dv: Tensor | None,
    cu_seqlens_q: Tensor | None,
    cu_seqlens_k: Tensor | None,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    alibi_slopes: Tensor | None,
    deterministic: bool,
    rng_state: Tensor | None = None,
    zero_tensors: bool = False,
) -> None:
    """Writes `dq`, `dk` and `dv`. `out` and `softmax_lse` may be over more keys than these."""
    if q.element_size() != 2:
        # Ring attention sums into `dq.to(torch.float32)`, and sends buffers of that type around.
        raise UnsupportedError(
            f"flash_attn's private backward takes no {q.dtype}, since its callers give wrong "
            "gradients with that. Convert q, k and v to bfloat16 or float16."
        )
    if dropout_p and rng_state is None:
        raise ValueError("backward with dropout needs the rng_state that forward returned.")
    seed = rng_state[0] if dropout_p and rng_state is not None else None
    inputs = q, k, v, cu_seqlens_q, cu_seqlens_k, None, alibi_slopes, seed, float(dropout_p)
    scoring = softmax_scale, softcap, window_size_left, 0 if causal else window_size_right
    found = calls.backward_of_a_part(dout, out, softmax_lse, (*inputs, *scoring), deterministic)
    for target, gradient in zip((dq, dk, dv), found, strict=True):
        if target is not None:
            target.detach().copy_(gradient)


def _flash_attn_backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    softmax_lse: Tensor,
    dq: Tensor | None,
    dk: Tensor | None,
    dv: Tensor | None,
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    alibi_slopes: Tensor | None,
    deterministic: bool,
    rng_state: Tensor | None = None,
) -> None:
    tensors = dout, q, k, v, out, softmax_lse, dq, dk, dv
    scoring = softmax_scale, causal, window_size_left, window_size_right, softcap, alibi_slopes
    _flash_attn_varlen_backward(
        *tensors, None, None, 0, 0, dropout_p, *scoring, deterministic, rng_state
    )


_wrapped_flash_attn_forward = _flash_attn_forward
_wrapped_flash_attn_backward = _flash_attn_backward
_wrapped_flash_attn_varlen_forward = _flash_attn_varlen_forward
_wrapped_flash_attn_varlen_backward = _flash_attn_varlen_backward
