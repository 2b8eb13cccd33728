"""The conda channel, made by conda-index."""

import json
from collections.abc import Mapping
from pathlib import Path

from ..build import process, toolchain
from ..errors import InputError
from ..terminal import plain


def pages(packages: Mapping[str, Path], scratch: Path) -> dict[str, str]:
    """Each subdir's repodata.json. `packages` maps a path in the site to where that file is now."""
    if not packages:
        return {}
    for path, source in packages.items():
        (scratch / path).parent.mkdir(parents=True, exist_ok=True)
        (scratch / path).symlink_to(source.absolute())
    python = toolchain.install("conda-build") / "bin" / "python"
    command = [python, "-I", "-m", "conda_index", scratch / "conda", "--threads", "1"]
    process.run(command, "conda-index", quiet=True)
    found = {
        file.relative_to(scratch).as_posix(): file.read_text("utf-8")
        for file in sorted(scratch.glob("conda/*/repodata.json"))
    }
    # conda-index passes over a package that it can't read.
    for path in packages:
        folder, _, name = path.rpartition("/")
        repodata = json.loads(found.get(f"{folder}/repodata.json", "{}"))
        if not any(name in repodata.get(key, ()) for key in ("packages", "packages.conda")):
            raise InputError(plain(f"conda-index can't read {name}. Build it again."))
    return found
