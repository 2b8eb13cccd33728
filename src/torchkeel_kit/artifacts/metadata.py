"""Fills in an artifact from its package metadata."""

import configparser
import email
import email.message
import json
import re
from collections.abc import Callable
from typing import Any, TypeVar

from packaging.metadata import RawMetadata, parse_email
from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.tags import Tag, parse_tag
from packaging.utils import canonicalize_name, parse_wheel_filename
from packaging.version import Version

from ..masking import mask
from . import declared, installability
from .archives import RefusedError
from .model import Artifact
from .window import DamagedError

# The members that these functions read.
WANTED = re.compile(
    r"[^/]+\.dist-info/(METADATA|WHEEL|RECORD|entry_points\.txt)|info/(index|paths|link)\.json"
)
LINUX_ONLY = "keel reads Linux artifacts only. Name the Linux build"

_T = TypeVar("_T")


def _linux_only(platforms: set[str]) -> None:
    if not any("linux" in platform or platform in ("any", "noarch") for platform in platforms):
        raise RefusedError(f"it is built for {', '.join(sorted(platforms))}, and {LINUX_ONLY}")


def _valid(field: str, value: str, parse: Callable[[str], _T]) -> _T:
    """An invalid value is its author's mistake, so downloading the file again would not help."""
    try:
        return parse(value)
    except ValueError as error:
        raise RefusedError(
            f"its {field} is {mask(value)[:200]!r}, which installers don't accept. "
            "Correct that in the project's metadata, and build it again"
        ) from error


def core_fields(text: bytes) -> RawMetadata:
    """Of a wheel's METADATA or an sdist's PKG-INFO."""
    return parse_email(text.decode(errors="replace"))[0]


def requires_python(fields: RawMetadata) -> str | None:
    """None if it is invalid. pip then installs the package on any Python."""
    try:
        return str(SpecifierSet(fields.get("requires_python", "")))
    except InvalidSpecifier:
        return None


def of_wheel_name(artifact: Artifact) -> None:
    """Installers go by the tags in the file's name, where it has them."""
    try:
        artifact.tags = parse_wheel_filename(artifact.path.name)[3]
    except ValueError:
        return
    _linux_only({tag.platform for tag in artifact.tags})


def of_wheel(artifact: Artifact, texts: dict[str, bytes]) -> None:
    """Also of a folder that holds one unpacked wheel."""
    folders = [name.removesuffix("/METADATA") for name in texts if name.endswith("/METADATA")]
    if len(folders) != 1:
        if artifact.format == "folder":
            return
        raise RefusedError(
            f"it has {len(folders)} .dist-info/METADATA files, and a wheel has one. Build it again"
        )

    def text(name: str) -> str:
        return texts.get(f"{folders[0]}/{name}", b"").decode(errors="replace")

    _of_core(artifact, texts[f"{folders[0]}/METADATA"])
    wheel = email.message_from_string(text("WHEEL"))
    if not artifact.tags:
        artifact.tags = _tags(wheel)
        if artifact.tags:
            _linux_only({tag.platform for tag in artifact.tags})
    _of_entry_points(artifact, text("entry_points.txt"))
    if artifact.format == "wheel":
        version = wheel.get("Wheel-Version", "").strip()
        artifact.defects += installability.of_wheel(artifact, folders[0], texts, version)


def of_dist_info(artifact: Artifact, core: bytes, wheel: str = "") -> None:
    """From the texts of METADATA and WHEEL, where no file is there to install."""
    _of_core(artifact, core)
    artifact.tags = _tags(email.message_from_string(wheel))


def _tags(wheel: email.message.Message) -> frozenset[Tag]:
    lines = (line.strip() for line in wheel.get_all("Tag", []))
    return frozenset(tag for line in lines for tag in _valid("Tag", line, parse_tag))


def _of_core(artifact: Artifact, text: bytes) -> None:
    artifact.core_metadata, fields = text, core_fields(text)
    name = fields.get("name", "")
    artifact.name = _valid("Name", name, lambda name: canonicalize_name(name, validate=True))
    artifact.version = str(_valid("Version", fields.get("version", ""), Version))
    if (python := requires_python(fields)) is None:
        value = fields["requires_python"]
        artifact.ignored_fields.append(f"Requires-Python is {value!r}, which is no valid range")
    artifact.requires_python = python or ""
    lines = fields.get("requires_dist", [])
    found = (_valid("Requires-Dist", line, declared.from_wheel) for line in lines)
    artifact.dependencies = [*filter(None, found)]


def _of_entry_points(artifact: Artifact, text: str) -> None:
    entry_points = configparser.ConfigParser(delimiters="=", interpolation=None, strict=False)
    entry_points.optionxform = str  # type: ignore[assignment,method-assign]
    try:
        entry_points.read_string(text)
    except configparser.Error:
        artifact.defects.append("its entry_points.txt can't be parsed")
        return
    scripts = entry_points["console_scripts"] if entry_points.has_section("console_scripts") else {}
    for name, target in scripts.items():
        artifact.scripts.append(name)
        if ":" not in target:
            artifact.defects.append(f"its script {name} names no function")


def _field(record: Any, key: str, default: Any, item: type | None = None) -> Any:
    """`record[key]`, which must be of the type of `default`, and hold only `item`s."""
    value: Any = record.get(key) if isinstance(record, dict) else ...
    value = default if value is None else value
    if type(value) is not type(default) or (item and not all(type(v) is item for v in value)):
        raise DamagedError(f"its metadata has no valid {key!r}")
    return value


def of_conda_record(artifact: Artifact, index: Any) -> None:
    """From a package's info/index.json, or from its record in an environment."""
    artifact.name, artifact.version = _field(index, "name", ""), _field(index, "version", "")
    if not (artifact.name and re.fullmatch(r"\w+([.+!]\w+)*", artifact.version, re.ASCII)):
        raise DamagedError("its info/index.json lacks a valid name or version")
    artifact.conda_index = index
    artifact.subdir = _field(index, "subdir", "") or "noarch"
    _linux_only({artifact.subdir})
    artifact.noarch_python = index.get("noarch") == "python"
    artifact.dependencies, artifact.constraints = (
        [_valid("dependency", line, declared.from_conda) for line in _field(index, key, [], str)]
        for key in ("depends", "constrains")
    )


def of_conda(artifact: Artifact, texts: dict[str, bytes]) -> None:
    if "info/index.json" not in texts:
        raise DamagedError("it has no info/index.json")
    index, paths, link = (
        json.loads(texts.get(f"info/{name}.json", b"{}")) for name in ("index", "paths", "link")
    )
    of_conda_record(artifact, index)
    entry_points = _field(_field(link, "noarch", {}), "entry_points", [], str)
    artifact.scripts = [line.partition("=")[0].strip() for line in entry_points]
    if type(index.get("build_number")) is not int or not _field(index, "build", ""):
        artifact.defects.append("its info/index.json lacks a build or a build number")
    # A tar stream that stops between two members looks whole.
    for entry in _field(paths, "paths", [], dict):
        name = _field(entry, "_path", "")
        present = name in artifact.files or name in artifact.links
        if not present and entry.get("path_type") != "directory":
            raise DamagedError(f"it lacks {name}, which info/paths.json lists")
