"""All that is asked of rattler. It runs as a process of its own: see `worker`."""

import asyncio
import json
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import rattler
from rattler.exceptions import InvalidMatchSpecError, SolverError

from . import UNSOLVABLE, condarc

_KEPT = ("python", "pytorch", "libtorch")


def _client() -> rattler.Client:
    """It retries, and has the mirrors, proxies and logins of the user's pixi."""
    config = rattler.Config.load_from_default_locations("pixi")
    if not condarc.verifies():
        config.set("tls-no-verify", "true")
    return rattler.Client.from_config(config)


async def _matches(spec: str) -> list[rattler.RepoDataRecord]:
    subdirs = await rattler.Gateway(client=_client()).query(
        [condarc.channel()], [rattler.Platform.current(), "noarch"], [spec], recursive=False
    )
    return [record for records in subdirs for record in records]


async def _link(records: list[rattler.RepoDataRecord], prefix: str, subdir: Any = "") -> None:
    await rattler.install(
        records,
        prefix,
        platform=rattler.Platform(subdir) if subdir else None,
        client=_client(),
        show_progress=False,
        execute_link_scripts=False,
    )


async def install(
    prefix: str, specs: list[str], files: Sequence[str] = (), subdir: Any = ""
) -> None:
    """Adds `specs`, and `files` without their dependencies. An installed torch stays as it is."""
    installed = [rattler.PrefixRecord.from_path(p) for p in Path(prefix).glob("conda-meta/*.json")]
    local = [await rattler.RepoDataRecord.from_package_archive(file) for file in files]
    kept = [record for record in installed if record.name.normalized in _KEPT]
    records = await rattler.solve(
        [condarc.channel()],
        # The solver would refuse the text `six 1.17.0`, which is how conda-build writes a pin.
        [*map(rattler.MatchSpec, specs), *(record.name.normalized for record in kept)],
        gateway=rattler.Gateway(client=_client()),
        platforms=[subdir or rattler.Platform.current(), "noarch"],
        locked_packages=installed,
        pinned_packages=kept,
        virtual_packages=rattler.VirtualPackage.detect(rattler.VirtualPackageOverrides.from_env()),
    )
    own = {record.name.normalized for record in local}
    await _link([*(r for r in records if r.name.normalized not in own), *local], prefix, subdir)


async def install_alone(prefix: str, specs: list[str]) -> None:
    """Installs the newest match of each spec, and no dependency."""
    records = []
    for spec in specs:
        if not (matches := await _matches(spec)):
            raise LookupError(f"the channel has no package that matches {spec}")
        records.append(max(matches, key=lambda record: (record.version, record.build_number)))
    await _link(records, prefix)


async def torch_builds(pattern: str) -> dict[str, dict[str, str]]:
    found: dict[str, dict[str, str]] = {}
    for record in await _matches(f"pytorch >=2.9 {pattern}"):
        for line in record.depends:
            name, *rest = line.split()
            if name == "python_abi" and not line.endswith("t"):  # not free-threaded
                builds = found.setdefault(str(record.version), {})
                builds[rest[0].removesuffix(".*")] = str(record.build)
    if not found:
        raise LookupError(f"no build matches {pattern}. Check --torch-build and the channel")
    return found


if __name__ == "__main__":
    work: Any = globals()[sys.argv[1]]
    try:
        print("\n" + json.dumps(asyncio.run(work(*json.loads(sys.argv[2])))), flush=True)
    except Exception as error:
        print(error, file=sys.stderr, flush=True)
        os._exit(UNSOLVABLE if isinstance(error, SolverError | InvalidMatchSpecError) else 1)
    os._exit(0)
