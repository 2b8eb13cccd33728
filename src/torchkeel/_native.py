"""Loads the native libraries, and keeps what became of each backend."""

import importlib
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from ._version import __version__

_FOLDER = Path(__file__).parent

if TYPE_CHECKING:
    from torchkeel_kit.runtime import loader
elif (_FOLDER / "_loader.py").exists():
    loader = importlib.import_module("._loader", __package__)
else:
    raise ImportError(
        f"{_FOLDER} is torchkeel's source, which has no compiled kernels. Run `pip install .` in "
        "the checkout, and keep its src folder off PYTHONPATH."
    )

UnsupportedError = loader.UnsupportedError
translate = loader.translate

PACKAGE = loader.Package("torchkeel", __version__, _FOLDER)
BACKENDS = PACKAGE.load(["cpu", "cuda"])
LOADED = BACKENDS["cpu"].reason is None

# `python -m torchkeel` imports the package first, and its job is to report such a failure.
_RUN_AS_COMMAND = sys.argv[:1] == ["-m"] and bool({"torchkeel", "-mtorchkeel"} & {*sys.orig_argv})
if not LOADED and not _RUN_AS_COMMAND:
    raise ImportError(BACKENDS["cpu"].refusal())
