"""The short ways for attention, where nothing records or changes the call.

Such a call often waits for the host alone. Four views from Python take as long as it does, and the
way past autograd with all of the operator's arguments a third as long. Each function here gives the
output, or None for a call that needs the usual way, be it only for its error.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.compiler import is_compiling

from ..._core import kernels, modes
from . import sharded

_PLAIN = kernels.without_autograd("_attention_plain")
_BY_HEADS = kernels.without_autograd("_attention_by_heads")
_DECODE = kernels.without_autograd("_attention_decode")
_PLAIN_TYPES = frozenset({Tensor, type(None)})


def attend_plainly(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    q_starts: Tensor | None,
    k_starts: Tensor | None,
    scoring: tuple[Any, ...],
) -> Tensor | None:
    """In the layout of flash-attn."""
    if (
        is_compiling()
        or not (type(q) is type(k) is type(v) is Tensor)
        or not (q_starts is k_starts is None or type(q_starts) is type(k_starts) is Tensor)
        or modes.is_watched(q, k, v)
    ):
        return None
    return _run(_PLAIN, q, k, v, q_starts, k_starts, *scoring)


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    pairs: Tensor | None,
    used: Tensor | None,
    scale: float | None,
    limits: tuple[int, int],
    as_torch: bool,
    groups: bool,
) -> Tensor | None:
    """In the layout of torch.

    `pairs` is a mask or a bias. `as_torch` aligns the window at the top left, and gives the output
    torch's layout. `groups` is whether `k` and `v` may have fewer heads.
    """
    if (
        is_compiling()
        or not (type(q) is type(k) is type(v) is Tensor)
        or not (pairs is None or type(pairs) is Tensor)
        or not (scale is None or type(scale) is float)
        or modes.is_watched(q, k, v, pairs)
    ):
        return None
    sharded.check_whole()
    return _run(_BY_HEADS, q, k, v, pairs, used, scale, *limits, as_torch, groups)


def decode(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    layout: tuple[Any, ...],
    scoring: tuple[Any, ...],
    splits: int,
) -> Tensor | None:
    """`layout` is the operator's arguments from cache_seqlens to block_table."""
    if (
        is_compiling()
        or not (type(q) is type(k_cache) is type(v_cache) is Tensor)
        or not _PLAIN_TYPES.issuperset(map(type, layout))
        or modes.is_watched(q, k_cache, v_cache)
    ):
        return None
    sharded.check_whole()
    return _run(_DECODE, q, k_cache, v_cache, *layout, None, *scoring, splits)


def _run(kernel: Callable[..., Tensor], *arguments: Any) -> Tensor | None:
    q = arguments[0]
    try:
        if q.is_cuda and (not q.dim() or q.shape[-1] % 8):  # The latter may gain by padding.
            return None
        if kernels.ON_FIRST_USE:
            kernels.note_use(q)
        return kernel(*arguments)
    except RuntimeError:
        return None
