"""Sends calls of torch's own functions to torchkeel's kernels, where those are faster."""

import copy
import sys
import threading
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from ._version import __version__

__all__ = ["disable", "enable", "routed"]

_TAG = f"torchkeel-{__version__}"
_lock = threading.RLock()
_library: Any = None
_counts: dict[str, dict[str, Any]] = {}
# Whether a compiled graph holds one of our operators in place of torch's.
_has_compiled = False


class _Enabled:
    def __init__(self, was_enabled: bool) -> None:
        self._was_enabled = was_enabled

    def __enter__(self) -> None:
        pass

    def __exit__(self, *exception: object) -> None:
        if not self._was_enabled:
            disable()


def enable() -> _Enabled:
    """From now on, in every thread, torch's attention, `grouped_mm` and batched linear algebra run
    on torchkeel wherever that means the same and is faster. `routed()` starts counting afresh.

    As a context manager, it leaves things as it found them.
    """
    from ._routes import ROUTES

    global _library
    with _lock:
        if _library is not None:
            return _Enabled(True)
        _counts.clear()
        library = torch.library.Library("aten", "IMPL")  # type: ignore[no-untyped-call]
        for route in ROUTES:
            for key in route.keys:
                kernel = partial(_dispatch, route, route.torchs_kernel(key))
                library.impl(route.operator, kernel, key, with_keyset=True)  # type: ignore[no-untyped-call]
        _library = library
        _forget_kernels()
        # The compiler keeps graphs on disk, where a process without torchkeel would find them.
        torch.compiler.config.cache_key_tag += _TAG
        return _Enabled(False)


def disable() -> None:
    """Gives every call back to torch. If compiled code took ours, torch compiles afresh."""
    global _library, _has_compiled
    with _lock:
        if _library is None:
            return
        _library._destroy()
        _library = None
        _forget_kernels()
        config = torch.compiler.config
        config.cache_key_tag = config.cache_key_tag.replace(_TAG, "")
        if _has_compiled and "torch._dynamo" in sys.modules:
            torch.compiler.reset()
        _has_compiled = False


def _forget_kernels() -> None:
    """The dispatcher that traces in Python remembers which kernel it found for each key."""
    from ._routes import ROUTES

    for route in ROUTES:
        getattr(torch.ops.aten, route.operator).default._dispatch_cache.clear()


def routed() -> dict[str, dict[str, Any]]:
    """`{operator: {"taken": count, "left": {reason: count}}}`, since the last `enable()`.

    Attention in compiled code counts each time that the compiler traces it.
    """
    with _lock:
        return copy.deepcopy(_counts)


def _dispatch(
    route: Any,
    torchs: Callable[..., Any],
    keys: Any,
    *arguments: Any,
    **options: Any,
) -> Any:
    global _has_compiled
    reason = route.reason_to_leave(arguments, options)
    result = None
    if reason is None:
        try:
            result = route.ours(*arguments, **options)
            _has_compiled |= type(arguments[0]) not in (torch.Tensor, torch.nn.Parameter)
        except torch.OutOfMemoryError:
            raise
        except (RuntimeError, ValueError):
            # torch then gives its own result, or its own error.
            reason = "torchkeel doesn't take these inputs"
    with _lock:
        entry = _counts.get(route.name) or _counts.setdefault(route.name, {"taken": 0, "left": {}})
        if reason is None:
            entry["taken"] += 1
            return result
        entry["left"][reason] = entry["left"].get(reason, 0) + 1
    return torchs(keys, *arguments, **options)
