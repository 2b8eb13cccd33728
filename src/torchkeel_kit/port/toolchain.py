"""The compilers, headers and GPUs that a port is built with and for."""

import os
import re
import shlex
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from .. import backends, toolchains
from ..backends import cuda
from ..errors import InputError
from ..toml_file import suggest
from ..toolchains import host
from ..toolchains.compilers import Compilers
from . import headers

OLDEST_TORCH = "2.10"
OLDEST_PYTHON = (3, 10)
BACKENDS = ("cpu", "cuda")


@dataclass(frozen=True)
class Toolchain:
    backend: backends.Backend
    architecture: str
    host_requires: tuple[str, ...] = ()

    @cached_property
    def host(self) -> Path | None:
        return host.install(self.host_requires, self.architecture) if self.host_requires else None

    @property
    def has_cuda(self) -> bool:
        return bool(self.backend.targets)

    @cached_property
    def compilers(self) -> Compilers:
        return self.backend.compilers(self.architecture)

    def program(self, name: str) -> str:
        """One of gcc's or binutils' programs, such as `g++` or `nm`."""
        return shlex.split(self.compilers.variables["CXX"])[0].removesuffix("g++") + name

    @cached_property
    def includes(self) -> list[Path]:
        (python,) = toolchains.install("python", dependencies=False).glob("include/python3*")
        return [*headers.folders(), python, *([self.host / "include"] if self.host else [])]

    @cached_property
    def cuda_includes(self) -> list[Path]:
        libraries = toolchains.install("cuda-libraries", dependencies=False)
        return [cuda.toolkit(prefix) / "include" for prefix in (self.compilers.prefix, libraries)]

    @cached_property
    def cuda_runtime(self) -> Path:
        return cuda.runtime_folder(self.compilers.prefix, self.architecture)

    @cached_property
    def forced_targets(self) -> list[str]:
        """Those that the user has named, which also replace a package's own."""
        named = re.findall(r"[^\s,;]+", os.environ.get("KEEL_CUDA_TARGETS", ""))
        return [self._known(target, "KEEL_CUDA_TARGETS") for target in named]

    @cached_property
    def targets(self) -> list[str]:
        """For a package that names none."""
        listed = []
        for word in re.findall(r"[^\s,;]+", os.environ.get("TORCH_CUDA_ARCH_LIST", "")):
            number = word.removesuffix("+PTX").replace(".", "")
            kinds = ("sm", "compute") if word.endswith("+PTX") else ("sm",)
            listed += [self._known(f"{kind}_{number}", "TORCH_CUDA_ARCH_LIST") for kind in kinds]
        return self.forced_targets or listed or [*self.backend.default_targets]

    def _known(self, target: str, variable: str) -> str:
        if target not in self.backend.targets:
            raise InputError(
                f"{variable} names the unknown GPU {target!r}. "
                + suggest(target, self.backend.targets)
            )
        return target

    def variables(self) -> dict[str, str]:
        """Those that compilers and build scripts run under."""
        wanted = ("PATH", "CC", "CXX", "NVCC_APPEND_FLAGS")
        variables = {
            name: text for name, text in self.compilers.variables.items() if name in wanted
        }
        if self.has_cuda:
            spelt = (re.sub(r"(\w+)_(\d+)(\d)", r"\2.\3\1", target) for target in self.targets)
            listed = (re.sub(r"compute(a?)", r"\1+PTX", word).replace("sm", "") for word in spelt)
            variables["TORCH_CUDA_ARCH_LIST"] = ";".join(listed)
            variables |= {"CUDA_HOME": str(self.compilers.prefix), "FORCE_CUDA": "1"}
        if self.host:
            # Where a script looks for its libraries.
            variables |= dict.fromkeys(("CONDA_PREFIX", "CMAKE_PREFIX_PATH"), str(self.host))
            variables |= {"PKG_CONFIG_LIBDIR": str(self.host / "lib" / "pkgconfig")}
        return variables

    def facts(self) -> dict[str, Any]:
        """What the stand-in for torch says of CUDA."""
        if not self.has_cuda:
            return {"cuda": None, "cuda_home": None, "targets": [], "capability": 0}
        pin = next(spec for spec in toolchains.pinned("cuda") if spec.startswith("cuda-version"))
        return {
            "cuda": pin.split()[1].removesuffix(".*"),
            "cuda_home": str(self.compilers.prefix),
            "targets": self.targets,
            "capability": min(int(re.sub(r"\D", "", target)) for target in self.targets),
        }
