"""Loads the native libraries, and keeps what became of each backend."""

import importlib.util
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from .._version import __version__

_FOLDER = Path(__file__).parents[1]

if TYPE_CHECKING:
    from torchkeel_kit.runtime import loader
elif importlib.util.find_spec(".._loader", __package__):
    from .. import _loader as loader  # The build adds this module.
else:
    raise ImportError(
        f"{_FOLDER} is torchkeel's source, which has no compiled kernels. Run `pip install .` in "
        "the checkout, and keep its src folder off PYTHONPATH."
    )

UnsupportedError = loader.UnsupportedError
translate = loader.translate
backend_for = loader.backend_for
describe_path = loader.describe_path

PACKAGE = loader.Package("torchkeel", __version__, _FOLDER)
BACKENDS = PACKAGE.load(["cpu", "cuda", "rocm", "xpu"])
LOADED = BACKENDS["cpu"].reason is None

# `python -m torchkeel` imports the package first, and its job is to report such a failure.
_RUN_AS_COMMAND = sys.argv[:1] == ["-m"] and bool({"torchkeel", "-mtorchkeel"} & {*sys.orig_argv})
if not LOADED and not _RUN_AS_COMMAND:
    raise ImportError(BACKENDS["cpu"].refusal())


def first_use_warnings() -> dict[str, Callable[[], None]]:
    """For each type of device whose backend has a path that never ran on its hardware."""
    remedy = "Check torchkeel's results on yours with `python -m torchkeel selftest`."
    serving = {device: BACKENDS[backend_for(device)] for device in ("cpu", "cuda", "xpu")}
    return {
        device: partial(backend.warn_if_unproven, remedy)
        for device, backend in serving.items()
        if backend.reason is None and backend.unproven
    }
