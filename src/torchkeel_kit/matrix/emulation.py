"""Python for another architecture, which runs under qemu wherever it is called from."""

import platform
import shlex
from collections.abc import Sequence
from pathlib import Path

from .. import conda, toolchains
from ..artifacts.model import Artifact

# What this machine can run besides its own programs.
EMULATED = {"aarch64"} if platform.machine() == "x86_64" else set()
# How many times longer a step may take.
SLOWDOWN = 10
# With SME, torch's own float32 LAPACK gives wrong results under qemu. The other two are slow there.
_CPU = "max,sme=off,sve=off,pauth=off"


def needed(artifacts: Sequence[Artifact]) -> str | None:
    """The architecture that they must be emulated for, if any."""
    wheels = (artifact.architectures for artifact in artifacts if artifact.format == "wheel")
    return next((min(named) for named in wheels if named and named <= EMULATED), None)


def install_python(prefix: Path, python: str, architecture: str) -> None:
    """Its `bin/python` is a script, so that a child of the same program is emulated too."""
    conda.create(
        prefix,
        [f"python={python}", "libstdcxx"],
        glibc=toolchains.glibc(),
        architecture=architecture,
    )
    tools = toolchains.install("qemu")
    command = [
        tools / "bin" / f"qemu-execve-{architecture}",
        *("-L", tools / f"{architecture}-conda-linux-gnu" / "sysroot"),
        # torch expects the host to have libstdc++.
        *("-E", f"LD_LIBRARY_PATH={prefix / 'lib'}"),
    ]
    real = shlex.quote(str(prefix / "bin" / f"python{python}"))
    (script := prefix / "bin" / "python").unlink()
    script.write_text(
        f'#!/bin/sh\nexport QEMU_CPU="${{QEMU_CPU:-{_CPU}}}"\n'
        f'exec {shlex.join(map(str, command))} -0 "$0" {real} "$@"\n'
    )
    script.chmod(0o755)
