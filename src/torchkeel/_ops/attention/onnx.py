"""Attention in the operators that ONNX has. It only ever goes into an exported graph."""

import sys
from typing import Any

import torch
from torch import Tensor

from ..._core.native import UnsupportedError


def is_exporting() -> bool:
    return (
        "torch.onnx" in sys.modules
        and torch.compiler.is_exporting()
        and torch.onnx.is_in_onnx_export()
    )


def _visible(call: Any) -> tuple[Tensor, Tensor]:
    """Which keys each query sees, and how far each lies from the query's own place."""
    rows, columns = (torch.arange(t.shape[1], device=t.device) for t in (call.q, call.k))
    queries, keys = (
        tensor.shape[1] if used is None else used.view(-1, 1, 1, 1)
        for tensor, used in ((call.q, call.seqused_q), (call.k, call.seqused_k))
    )
    ahead = columns - rows[:, None] - (0 if call.top_left else keys - queries)
    visible = (columns < keys) & (rows[:, None] < queries)
    left, right = call[11:13]
    for limit, distance in (left, -ahead), (right, ahead):
        visible = visible & (distance <= limit) if limit >= 0 else visible
    return visible if call.mask is None else visible & call.mask, ahead


def attend(call: Any, _: object) -> tuple[Tensor, Tensor]:
    if call.dropout_p or call.cu_seqlens_q is not None or call.mask_patterns is not None:
        raise UnsupportedError(
            "attention with dropout, packed sequences or a block mask can't go into ONNX. Export "
            "the model in eval mode, with a padded batch and a dense mask."
        )
    if call.k.itemsize == 1:
        raise UnsupportedError("attention of 8 bits can't go into ONNX. Widen its inputs first.")
    precise = torch.promote_types(call.q.dtype, torch.float32)
    q, k, v = (tensor.transpose(1, 2).to(precise) for tensor in call[:3])
    k, v = (
        t[:, :, None].expand(-1, -1, q.shape[1] // t.shape[1], -1, -1).flatten(1, 2) for t in (k, v)
    )
    scale, softcap = call[9:11]
    scores = q @ k.mT * (q.shape[-1] ** -0.5 if scale is None else scale)
    scores = softcap * torch.tanh(scores / softcap) if softcap else scores
    visible, ahead = _visible(call)
    if call.alibi_slopes is not None:
        scores = scores - call.alibi_slopes[..., None, None] * ahead.abs()
    scores = (scores if call.bias is None else scores + call.bias).masked_fill(~visible, -torch.inf)
    if call.sinks is not None:
        scores = torch.cat([scores, call.sinks[:, None, None].expand(*scores.shape[:3], 1)], -1)
    is_blind = scores.amax(-1, keepdim=True) == -torch.inf
    weights = scores.masked_fill(is_blind, 0).softmax(-1).masked_fill(is_blind, 0)
    out = weights[..., : k.shape[2]] @ v
    return out.transpose(1, 2).to(call.q.dtype), scores.logsumexp(-1)
