"""Takes a package as far as knowing what to compile, for a backend or for the one that suits."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from .. import backends
from ..errors import InputError
from ..progress import say, step
from . import setup_script, source
from .toolchain import BACKENDS, Toolchain

_NVIDIA_DRIVER = Path("/dev/nvidiactl")


def has_gpu() -> bool:
    return _NVIDIA_DRIVER.exists()


@dataclass(frozen=True)
class Prepared:
    # The copy that is built.
    top: Path
    tools: Toolchain
    declared: setup_script.Declared


class _NothingToBuildError(InputError):
    """With this backend."""


@dataclass(frozen=True)
class Preparation:
    found: source.Source
    architecture: str
    build_requires: Sequence[str]
    host_requires: tuple[str, ...]
    scratch: Path

    def for_backend(self, backend: str) -> Prepared:
        (folder := self.scratch / backend / "setup").mkdir(parents=True)
        top, name = self.found.unpack(self.scratch / backend / "source"), self.found.name
        tools = Toolchain(backends.ALL[backend], self.architecture, self.host_requires)
        with step(f"running the package's setup.py for {backend}"):
            declared = setup_script.run(top, self.found.recipe, self.build_requires, tools, folder)
        if not declared.extensions:
            raise _NothingToBuildError(
                f"the setup.py of {name} declares no extension for {backend}. Try the other "
                "backend. A package that compiles its code when it is imported can't be ported."
            )
        if not tools.has_cuda and any(extension.needs_cuda for extension in declared.extensions):
            raise _NothingToBuildError(f"{name} always builds CUDA code. Use --backend cuda.")
        return Prepared(top, tools, declared)

    def for_this_machine(self) -> Prepared:
        """As pip would build it here, or else for CUDA if it builds nothing without."""
        files = source.code(self.found.unpack(self.scratch / "look"))
        possible = (
            self.found.recipe.backends or BACKENDS[: 1 + any(f.suffix == ".cu" for f in files)]
        )
        if len(possible) > 1 and not has_gpu():
            try:
                prepared = self.for_backend("cpu")
            except (setup_script.ScriptError, _NothingToBuildError):
                say("it doesn't build without CUDA")
            else:
                say("this machine has no NVIDIA GPU; --backend cuda would build for both")
                return prepared
        return self.for_backend(max(possible))
