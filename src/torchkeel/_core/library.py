"""Registers with torch, once in a process however often the package is imported."""

from collections.abc import Callable
from typing import Any

import torch

from . import native


def operator(name: str) -> Any:
    """The operator `torchkeel::<name>`. None only while `doctor` reports a library that failed."""
    return getattr(torch.ops.torchkeel, name).default if native.LOADED else None


def register_once(key: str, register: Callable[[Any], None]) -> None:
    """Calls `register` with a `torch.library.Library`, which is then kept alive."""

    def run() -> torch.library.Library:
        library = torch.library.Library("torchkeel", "FRAGMENT")  # type: ignore[no-untyped-call]
        register(library)
        return library

    if native.LOADED:
        native.PACKAGE.once(key, run)
