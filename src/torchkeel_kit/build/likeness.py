"""`--like`: builds a wheel again with the tools that it records, and compares the two."""

import argparse
import json
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from .. import files
from ..errors import InputError, KeelError
from ..progress import say
from ..provenance import sbom
from ..terminal import plain
from ..toolchains import exact

_MOST_BYTES = 16 << 20


def add_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--like",
        type=Path,
        metavar="WHEEL",
        help="take the exact tools that WHEEL records, and fail unless the result has its bytes",
    )


def _specs(wheel: Path) -> list[str]:
    try:
        with zipfile.ZipFile(wheel) as archive:
            (name,) = (n for n in archive.namelist() if n.endswith(f".dist-info/{sbom.PLACE}"))
            with archive.open(name) as member:
                tools = json.loads(member.read(_MOST_BYTES))["metadata"]["tools"]["components"]
        facts = [fact for tool in tools for fact in tool.get("properties", ())]
        specs = [str(fact["value"]) for fact in facts if fact["name"] == sbom.SPEC]
    except (OSError, zipfile.BadZipFile, ValueError, LookupError, TypeError, AttributeError) as e:
        raise InputError(
            f"{wheel} is not a wheel that records its tools. Name one that was built by a keel "
            "later than 0.1.0."
        ) from e
    for spec in specs:
        if not exact.SPEC.fullmatch(spec):
            raise InputError(
                plain(f"{wheel} records the tool {spec!r}, which is no exact version.")
            )
    return specs


@contextmanager
def tools_of(wheel: Path | None) -> Iterator[None]:
    with exact.using(_specs(wheel) if wheel else ()):
        yield


def _members(wheel: Path) -> set[tuple[str, int]]:
    with zipfile.ZipFile(wheel) as archive:
        return {(member.filename, member.CRC) for member in archive.infolist()}


def compare(wheel: Path | None, built: Sequence[Path]) -> None:
    """Call it before they are kept: one of them may take that wheel's place."""
    if wheel is None:
        return
    again = next((file for file in built if file.suffix == ".whl"), None)
    if again is None:
        raise InputError("--like compares wheels. Add --format wheel, or leave it out.")
    if files.sha256(again) != files.sha256(wheel):
        names = sorted({name for name, _ in _members(again) ^ _members(wheel)})
        found = ", ".join(name for name in names if not name.endswith("/RECORD")) or "its packing"
        raise KeelError(
            plain(
                f"the new {again.name} differs from {wheel} in {found[:600]}. Use the commit and "
                "the keel that its bill of materials names, and the same options and variables."
            )
        )
    say(f"it has the same bytes as {wheel}")
