"""Internal: what a symbol's name says about it."""

import re

_SHIM = re.compile(r"aoti_torch_|aoti_record_function_|torch_")
# The outermost name of a mangled C++ function, variable, vtable, type or thunk.
_OUTERMOST = r"_Z(?:T[VIST]|T[HW]|GV|T[hv][\dn_]+)?Z?N?[rVK]*[RO]?"
_TORCH = re.compile(_OUTERMOST + r"(?:2at|3c10|4c10d|5torch|6caffe2)")
_STD = re.compile(_OUTERMOST + r"(?:S[tabsiod]|9__gnu_cxx|10__cxxabiv1)|_Z(?:n[wa]|d[la])|__cxa_")
_NAMED = re.compile(_OUTERMOST + r"\d")
_PYTHON = re.compile(r"_?Py[A-Z_]")
# The interfaces of the libraries that manylinux promises and that give their symbols no version.
_SYSTEM = re.compile(
    r"(?:in|de)flate|crc32|adler32|(?:un)?compress|gz[a-z]|zlib|zError|get_crc_table"
    r"|XML_|X[A-Z][a-z]|Ice[A-Z]|Sm[cs][A-Z]|gl[A-Z]|g_[a-z]"
    # librt, which is a part of glibc and which torch loads. The table of the host's lacks it.
    r"|shm_(?:open|unlink)$|aio_[a-z]+(?:64)?$|lio_listio|mq_[a-z]+$"
    r"|timer_(?:create|delete|[gs]ettime|getoverrun)$"
)


def is_shim(symbol: str) -> bool:
    """Whether it is named as the functions of torch's stable C interface are."""
    return bool(_SHIM.match(symbol))


def is_torch_cpp(symbol: str) -> bool:
    return bool(_TORCH.match(symbol))


def registers(symbol: str) -> bool:
    """Whether it is of torch::Library, which takes schemas and kernels as C++ objects."""
    return symbol.startswith(("_ZN5torch7Library", "_ZNR5torch7Library"))


def is_std(symbol: str) -> bool:
    return bool(_STD.match(symbol))


def is_own_cpp(symbol: str) -> bool:
    """Whether it is C++ that neither torch nor the compiler's runtime would define."""
    return bool(_NAMED.match(symbol)) and not (is_torch_cpp(symbol) or is_std(symbol))


def readable(symbol: str) -> str:
    """A long C++ symbol cut down to its name, as in `torch::Library::_def(...)`."""
    outermost = re.match(r"_ZN[rVK]*[RO]?", symbol)
    at, parts = outermost.end() if outermost and len(symbol) > 60 else len(symbol), []
    while length := re.match(r"\d{1,3}", symbol[at : at + 3]):
        at += length.end() + int(length[0])
        parts.append(symbol[at - int(length[0]) : at])
    return f"{'::'.join(parts)}(...)" if len(parts) > 1 else symbol


def is_python(symbol: str) -> bool:
    return bool(_PYTHON.match(symbol))


def is_system(symbol: str) -> bool:
    return bool(_SYSTEM.match(symbol))
