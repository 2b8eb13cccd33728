"""Environments with torch from conda-forge, and local packages installed into them.

rattler runs in a child process, for the reasons that `torchkeel_kit.conda` gives.
"""

import asyncio
import json
import os
import platform
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from .. import conda
from .process import set_up

_KEPT = ("python", "pytorch", "libtorch")


def subdir() -> str:
    """The channel's name for this machine's platform."""
    return f"linux-{platform.machine().replace('x86_64', '64')}"


def _in_child(what: str, function: str, *arguments: object) -> Any:
    command = [sys.executable, "-m", __name__, function, json.dumps(arguments, default=str)]
    output = set_up(f"{what} ({conda.channel()})", command)
    return json.loads(output.splitlines()[-1])


def torch_builds(pattern: str) -> dict[str, dict[str, str]]:
    """For each version with a build that matches `pattern`: by Python, such a build's name."""
    return dict(_in_child("list the releases of pytorch", "list", pattern))


def install(prefix: Path, specs: Sequence[str], files: Sequence[Path] = ()) -> None:
    """Adds `specs`, and `files` without their dependencies. An installed torch stays as it is."""
    what = ", ".join([file.name for file in files] or specs)
    _in_child(f"install {what}", "install", prefix, specs, [file.absolute() for file in files])


async def _list(pattern: str) -> dict[str, dict[str, str]]:
    import rattler

    subdirs = await rattler.Gateway().query(
        [conda.channel()],
        [rattler.Platform.current()],
        [f"pytorch >=2.9 {pattern}"],
        recursive=False,
    )
    found: dict[str, dict[str, str]] = {}
    for record in (record for records in subdirs for record in records):
        for line in record.depends:
            name, *rest = line.split()
            if name == "python_abi" and not line.endswith("t"):  # not free-threaded
                builds = found.setdefault(str(record.version), {})
                builds[rest[0].removesuffix(".*")] = str(record.build)
    if not found:
        raise LookupError(f"no build matches {pattern}. Check --torch-build and the channel")
    return found


async def _install(prefix: str, specs: list[str], files: list[str]) -> None:
    import rattler

    installed = [rattler.PrefixRecord.from_path(p) for p in Path(prefix).glob("conda-meta/*.json")]
    local = [await rattler.RepoDataRecord.from_package_archive(file) for file in files]
    kept = [record for record in installed if record.name.normalized in _KEPT]
    records = await rattler.solve(
        [conda.channel()],
        [*specs, *(record.name.normalized for record in kept)],
        locked_packages=installed,
        pinned_packages=kept,
        virtual_packages=rattler.VirtualPackage.detect(rattler.VirtualPackageOverrides.from_env()),
    )
    own = {record.name.normalized for record in local}
    others = [record for record in records if record.name.normalized not in own]
    await rattler.install(
        [*others, *local], prefix, show_progress=False, execute_link_scripts=False
    )


if __name__ == "__main__":
    work: Any = {"list": _list, "install": _install}[sys.argv[1]]
    try:
        print("\n" + json.dumps(asyncio.run(work(*json.loads(sys.argv[2])))), flush=True)
    except Exception as error:
        print(error, flush=True)
        os._exit(1)
    os._exit(0)
