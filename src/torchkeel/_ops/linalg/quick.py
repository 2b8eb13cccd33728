"""The short way for cholesky_ex, the one function here whose peer may take only microseconds."""

from torch import Tensor
from torch.compiler import is_compiling

from ..._core import kernels, modes
from .arguments import KERNEL_DTYPES, LARGEST_ON_CPU
from .checked import UNCHECKED, Pair

_CHOLESKY = kernels.without_autograd("_linalg_cholesky")


def cholesky(a: Tensor) -> Pair | None:
    """None for a call that needs the usual way, be it only for its error."""
    if is_compiling() or type(a) is not Tensor or modes.is_watched(a):
        return None
    try:
        if a.dtype not in KERNEL_DTYPES or a.shape[-1] > LARGEST_ON_CPU:
            return None
        if kernels.ON_FIRST_USE:
            kernels.note_use(a)
        results: Pair = _CHOLESKY(a, UNCHECKED)
    except (IndexError, RuntimeError):
        return None
    return results
