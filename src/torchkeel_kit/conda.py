"""Conda environments and packages, through rattler, so that no conda need be installed.

rattler runs in a child process: its worker threads don't survive a fork, and can crash the
interpreter's shutdown.
"""

import asyncio
import os
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from .errors import KeelError


def channel() -> str:
    """conda-forge, or the mirror of it that the user names."""
    return os.environ.get("KEEL_CONDA_CHANNEL") or "conda-forge"


def create(prefix: Path, specs: Sequence[str], *, dependencies: bool = True) -> None:
    """Installs the packages that match `specs` into the folder `prefix`."""
    mode = "solve" if dependencies else "exact"
    path = os.pathsep.join([*filter(None, sys.path), str(Path(__file__).parents[1])])
    child = subprocess.run(
        [sys.executable, "-m", __name__, mode, str(prefix), *specs],
        env={**os.environ, "PYTHONPATH": path},
        capture_output=True,
        text=True,
        check=False,
    )
    if child.returncode != 0:
        raise KeelError(
            f"could not install {', '.join(specs)} from {channel()}: {child.stderr.strip()}\n"
            "Check the network and the free disk space, or set KEEL_CONDA_CHANNEL to a mirror."
        )


async def _install(mode: str, prefix: str, *specs: str) -> None:
    import rattler

    if mode == "solve":
        host = rattler.VirtualPackage.detect()
        records = await rattler.solve([channel()], specs, virtual_packages=host)
    else:
        platforms = [rattler.Platform.current(), rattler.Platform("noarch")]
        records = []
        for spec in specs:
            found = await rattler.Gateway().query([channel()], platforms, [spec], recursive=False)
            matches = [record for subdir in found for record in subdir]
            if not matches:
                raise LookupError(f"the channel has no package that matches {spec}")
            records.append(max(matches, key=lambda record: (record.version, record.build_number)))
    await rattler.install(records, prefix, show_progress=False, execute_link_scripts=False)


if __name__ == "__main__":
    try:
        asyncio.run(_install(*sys.argv[1:]))
    except Exception as error:
        print(error, file=sys.stderr, flush=True)
        os._exit(1)
    os._exit(0)
