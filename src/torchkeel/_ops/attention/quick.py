"""The short way for attention in torch's layout, where nothing records or changes the call.

Such a call often waits for the host alone, and four views from Python take as long as it does.
"""

import torch
from torch import Tensor
from torch.compiler import is_compiling

from ..._core import kernels, library, modes
from . import calls

_NAME = "_attention_by_heads"
_KERNEL = kernels.boxed(library.operator(_NAME))
library.register_once(
    _NAME, lambda into: into.impl(_NAME, torch.library.fallthrough_kernel, "Autograd")
)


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
    """The output, or None for a call that needs the usual way, be it only for its error.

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
    calls.check_whole()
    try:
        if q.dim() != 4 or (q.is_cuda and q.shape[3] % 8):  # The latter may gain by padding.
            return None
        if kernels.ON_FIRST_USE:
            kernels.note_use(q)
        out: Tensor = _KERNEL(q, k, v, pairs, used, scale, *limits, as_torch, groups)
    except RuntimeError:
        return None
    return out
