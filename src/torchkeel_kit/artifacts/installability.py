"""What would make pip or uv refuse a wheel, or install it wrongly."""

import csv
import re
from collections.abc import Iterator, Mapping

from packaging.utils import canonicalize_name, parse_wheel_filename
from packaging.version import Version

from .model import Artifact

_SCHEMES = ("purelib", "platlib", "headers", "scripts", "data")


def of_wheel(
    artifact: Artifact, folder: str, texts: Mapping[str, bytes], wheel_version: str
) -> Iterator[str]:
    """`folder` is its .dist-info, and `texts` has the members of that."""
    holds = f"it holds {artifact.name} {artifact.version}"
    try:
        if parse_wheel_filename(artifact.path.name)[:2] != (
            artifact.name,
            Version(artifact.version),
        ):
            yield f"{holds}, which is not what its name says"
    except ValueError:
        yield "its name is not of the form NAME-VERSION-PYTHON-ABI-PLATFORM.whl"
    if not canonicalize_name(folder).startswith(f"{artifact.name}-"):
        yield f"{holds}, but its metadata is in {folder}"
    tops = {name.partition("/")[0] for name in artifact.files if "/" in name}
    for top in sorted(tops - {folder}):
        if top.endswith(".dist-info"):
            yield f"it has {top} beside {folder}"
    for name in ("WHEEL", "RECORD"):
        if f"{folder}/{name}" not in texts:
            yield f"it has no {folder}/{name}"
    if f"{folder}/WHEEL" in texts and not re.fullmatch(r"1\.\d+", wheel_version):
        yield f"its WHEEL gives {wheel_version or 'nothing'} for Wheel-Version, and not 1.0"
    if not _is_record(texts.get(f"{folder}/RECORD", b"")):
        yield "its RECORD is not a list of paths, hashes and sizes"
    for name in sorted(artifact.files):
        top, _, rest = name.partition("/")
        if top.endswith(".data") and rest and rest.partition("/")[0] not in _SCHEMES:
            yield f"{name} is in no folder of .data that installers know"
    for name, target in artifact.links.items():
        if not (name.startswith(f"{folder}/") and target in artifact.files):  # such as a licence
            yield f"{name} is a symbolic link, which installers write out as a line of text"


def _is_record(text: bytes) -> bool:
    try:
        rows = csv.reader(text.decode().splitlines())
        return all(len(row) < 3 or not row[2] or row[2].isdigit() for row in rows)
    except (csv.Error, UnicodeDecodeError):
        return False
