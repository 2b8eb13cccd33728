"""Builds an editable install again before one of its packages is imported.

`keel develop` installs a copy of this file, with its orders beside it. Python imports it as it
starts, so what it needs beyond `sys` is imported late.
"""

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


def _build(orders: "dict[str, Any]") -> None:
    import fcntl
    import os
    import subprocess
    from pathlib import Path

    variables = {**os.environ, **orders["variables"]}
    variables["PATH"] = os.pathsep.join([orders["tools"], variables.get("PATH", os.defpath)])
    variables.pop("PYTHONPATH", None)
    cmake, folder = Path(orders["tools"], "cmake"), Path(orders["folder"])
    if not (cmake.exists() and folder.exists()):
        raise ImportError(
            f"the tools or the build folder of {orders['project']} are gone. Run `keel develop` "
            "there."
        )
    with Path(f"{folder}.lock").open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        for step in (["--build", folder], ["--install", folder, "--prefix", orders["site"]]):
            done = subprocess.run(
                [cmake, *map(str, step)],
                env=variables,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                errors="replace",
                check=False,
            )
            if done.returncode:
                raise ImportError(f"{orders['project']} doesn't build:\n{done.stdout}")


class _Finder:
    def __init__(self, packages: list[str]) -> None:
        self.waiting = packages

    def find_spec(self, name: str, *_: object) -> None:
        if name in self.waiting:
            import json
            from pathlib import Path

            _build(json.loads(Path(__file__).with_suffix(".json").read_bytes()))
            self.waiting = []


def watch(packages: list[str]) -> None:
    sys.meta_path.insert(0, _Finder(packages))
