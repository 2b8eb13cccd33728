"""Shapes and gradients of the attention operators. Each gives an output and a log-sum-exp."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._core import modes
from ..._core.native import UnsupportedError
from ..._core.operator import Arguments, Operator


class Extras(NamedTuple):
    """The operators' arguments after `right`. A call that needs none saves time with ()."""

    mask: Tensor | None = None
    mask_patterns: Tensor | None = None
    mask_span: Tensor | None = None
    bias: Tensor | None = None
    sinks: Tensor | None = None
    seqused_q: Tensor | None = None
    seqused_k: Tensor | None = None
    top_left: bool = False
    heads_first: bool = False
    q_descale: Tensor | None = None
    k_descale: Tensor | None = None
    v_descale: Tensor | None = None
    deterministic: bool = False


def _outputs(q: Tensor, v: Tensor, heads_first: bool = False) -> tuple[Tensor, Tensor]:
    *batch, rows, heads, _size = q.shape
    dtype = torch.bfloat16 if q.itemsize == 1 else q.dtype
    lse = q.new_empty((*batch, heads, rows), dtype=torch.promote_types(dtype, torch.float32))
    shape = *batch, rows, heads, v.shape[-1]
    if heads_first and batch:
        return torch.empty_permuted(shape, (0, 2, 1, 3), dtype=dtype, device=q.device), lse
    return q.new_empty(shape, dtype=dtype), lse


def _bias_gradient(call: Arguments) -> Tensor:
    """As csrc/ops/attention/pairs.h allocates it."""
    bias: Tensor = call.bias
    *_, items, heads, queries, keys = 1, 1, 1, 1, *bias.shape
    if queries != 1 and keys != 1:
        dtype = bias.dtype if bias.dtype == call.q.dtype else call.lse.dtype
        return bias.new_empty(items, heads, queries, keys, dtype=dtype)
    batch = call.q.shape[0] if call.cu_seqlens_q is None else call.cu_seqlens_q.shape[0] - 1
    return bias.new_empty(batch, call.q.shape[-2], queries, keys, dtype=call.lse.dtype)


def _has_values(tensor: Tensor | None) -> bool:
    return type(tensor) is Tensor and not tensor.is_meta


def _capacity(k: Tensor, table: Tensor | None) -> int:
    return k.shape[-3] * (1 if table is None else table.shape[1])


def _flops(call: Arguments, with_keys: int, with_values: int) -> int:
    """Of so many products of each kind. As in torch's count for its own, masks spare nothing."""
    q, starts = call.q, call.cu_seqlens_q
    if _has_values(starts):
        pairs = (starts.diff().long() * call.cu_seqlens_k.diff()).sum()
    else:
        shares = starts.shape[0] - 1 if starts is not None and call.block_table is None else 1
        pairs = q.shape[:-2].numel() * _capacity(call.k, call.block_table) // max(shares, 1)
    return int(2 * pairs * q.shape[-2] * (with_keys * q.shape[-1] + with_values * call.v.shape[-1]))


def gradients(
    of_out: Tensor,
    of_lse: Tensor | None,
    results: Sequence[Tensor],
    call: Sequence[Any],
    wants_bias: bool,
) -> tuple[Tensor, ...]:
    """Of a call of TRAINING, which gave `results`."""
    if torch.are_deterministic_algorithms_enabled():
        call = TRAINING.named(call)._replace(deterministic=True)
    if wants_bias:
        call = *TRAINING.named(call), True
    return BACKWARD(of_out, of_lse, *results, *call)


class _Training(Operator[tuple[Tensor, ...]]):
    """Also gives each query's softmax, which a log-sum-exp can't carry if scores are large."""

    def fake(self, call: Arguments) -> tuple[Tensor, ...]:
        out, lse = _outputs(call.q, call.v, call.heads_first)
        return out, lse, lse.new_empty(*lse.shape, 2)

    def keep(self, call: Arguments, results: Any) -> Sequence[Any]:
        return *results, *call

    def backward(self, kept: Any, grads: Any, needed: Any) -> Mapping[str, Tensor | None]:
        if needed.alibi_slopes:
            raise UnsupportedError("alibi_slopes gets no gradient. Detach it.")
        (of_out, of_lse, _), (out, lse, softmax, *arguments) = grads, kept
        call = self.arguments._make(arguments)
        of_out = torch.zeros_like(out) if of_out is None else of_out
        q, k, v, bias, sinks = gradients(of_out, of_lse, (out, lse, softmax), call, needed.bias)
        found = {"q": q, "k": k, "v": v}
        if needed.bias:
            found["bias"] = bias.sum_to_size(call.bias.shape).to(call.bias.dtype)
        if needed.sinks:
            found["sinks"] = sinks.sum((0, 2) if sinks.dim() == 3 else 1)
        return found

    def flops(self, call: Arguments) -> int:
        return _flops(call, 1, 1)


class _Forward(Operator[tuple[Tensor, Tensor]]):
    """Leaves a call that needs a gradient to TRAINING."""

    def why_no_gradient(self, call: Arguments) -> str:
        if call.k_descale is not None:
            return "attention over keys and values of 8 bits has no gradient. Widen them first."
        return (
            "attention over a paged cache has no gradient. Gather the pages, and call it without "
            "block_table."
        )

    def fake(self, call: Arguments) -> tuple[Tensor, ...]:
        return _outputs(call.q, call.v, call.heads_first)

    def record(self, function: Any, inputs: Sequence[Any]) -> Any:
        trains = modes.needs_gradient(self._tensors(inputs)) or modes.is_transformed()
        if (
            not trains
            or (call := self.named(inputs)).block_table is not None
            or call.k.itemsize == 1
        ):
            return super().record(function, inputs)
        return TRAINING.record(function, inputs)[:2]

    def flops(self, call: Arguments) -> int:
        return _flops(call, 1, 1)


class _Backward(Operator[tuple[Tensor, ...]]):
    differentiable = False
    no_gradient = (
        "attention has no second derivative. Use torch's scaled_dot_product_attention with its "
        "math backend."
    )

    def fake(self, call: Arguments) -> tuple[Tensor, ...]:
        return (
            *(tensor.new_empty(tensor.shape) for tensor in (call.q, call.k, call.v)),
            _bias_gradient(call) if call.wants_bias else call.q.new_empty(0),
            call.q.new_empty(0) if call.sinks is None else call.lse.new_empty(call.lse.shape),
        )

    def flops(self, call: Arguments) -> int:
        return _flops(call, 3, 2)


class _Decode(Operator[tuple[Tensor, Tensor]]):
    differentiable = False
    no_gradient = "flash_attn_with_kvcache has no gradient. Train with flash_attn_func."

    def fake(self, call: Arguments) -> tuple[Tensor, ...]:
        return _outputs(call.q, call.v_cache)

    def flops(self, call: Arguments) -> int:
        *rows, heads, size = call.q.shape
        starts, new = call.cu_seqlens_q, getattr(call, "k", None)
        keys = _capacity(call.k_cache, call.block_table)
        pairs = math.prod(rows) * keys
        if _has_values(call.cache_seqlens) and (starts is None or _has_values(starts)):
            queries = rows[1] if starts is None else starts.diff().long()
            added = 0 if new is None else new.shape[1] if starts is None else queries
            pairs = (queries * (call.cache_seqlens.long() + added)).sum()
        return int(2 * pairs * heads * (size + call.v_cache.shape[-1]))


class _Append(_Decode):
    def vmap(self, size: int, dims: Sequence[int | None], inputs: Sequence[Any]) -> Any:
        raise UnsupportedError("vmap can't append to a cache. Pass the whole batch to one call.")


class _Into(_Decode):
    """Writes the output in place, and gives the log-sum-exp."""

    def fake(self, call: Arguments) -> Any:
        return super().fake(call)[1]

    def vmap(self, size: int, dims: Sequence[int | None], inputs: Sequence[Any]) -> Any:
        raise UnsupportedError("vmap takes no out. Leave it out, and use the result.")


FORWARD = _Forward("attention_forward")
TRAINING = _Training("attention_training")
BACKWARD = _Backward("attention_backward")
DECODE = _Decode("attention_decode")
APPEND = _Append("attention_append")
DECODE_INTO, APPEND_INTO = _Into("attention_decode_into"), _Into("attention_append_into")
