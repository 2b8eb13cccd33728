"""Puts variants into a repository's `build/`, each whole, and touches nothing else there."""

import tempfile
from collections.abc import Sequence
from pathlib import Path

from ..errors import InputError
from ..progress import say
from ..terminal import plain
from . import hub


def write(out: Path, variants: Sequence[hub.Variant], kernel_version: int) -> list[Path]:
    build, base = out / "build", variants[0].wheels[0]
    targets = [build / variant.name for variant in variants]
    for target in targets:
        if target.exists() and not _is_export_of(base.package, target):
            raise InputError(
                plain(
                    f"{target} is not an export of {base.package}, and would be lost. Move it "
                    "away, or name another --out."
                )
            )
    build.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".keel-", dir=build) as work:
        for variant in variants:
            hub.fill(Path(work, variant.name), variant, kernel_version)
        for target in targets:
            if target.exists():
                target.rename(Path(work, f"{target.name}.old"))
            Path(work, target.name).rename(target)
    release = next(base.folder.glob("*.dist-info")).name
    for other in sorted(build.glob("torch*")):
        if not (other / release).is_dir():
            say(plain(f"warning: {other} is of another release. Export it again, or delete it"))
    return targets


def _is_export_of(package: str, folder: Path) -> bool:
    first = folder / "__init__.py"
    is_ours = first.is_file() and first.read_bytes().startswith(hub.HEADER.encode())
    return is_ours and (folder / package).is_dir()
