"""Internal: what a symbol's name says about it."""

import re

_SHIM = re.compile(r"aoti_torch_|aoti_record_function_|torch_")
# The outermost name of a mangled C++ function, variable, vtable, type or thunk.
_OUTERMOST = r"_Z(?:T[VIST]|T[HW]|GV|T[hv][\dn_]+)?Z?N?[rVK]*[RO]?"
_TORCH = re.compile(_OUTERMOST + r"(?:2at|3c10|4c10d|5torch|6caffe2)")
_STD = re.compile(_OUTERMOST + r"(?:S[tabsiod]|9__gnu_cxx|10__cxxabiv1)")


def is_shim(symbol: str) -> bool:
    """Whether it is named as the functions of torch's stable C interface are."""
    return bool(_SHIM.match(symbol))


def is_torch_cpp(symbol: str) -> bool:
    return bool(_TORCH.match(symbol))


def is_std(symbol: str) -> bool:
    return bool(_STD.match(symbol))
