"""Fills in an artifact from its package metadata. Raises ValueError where that is malformed."""

import configparser
import email
import json
import re
from typing import Any

from packaging.specifiers import SpecifierSet
from packaging.tags import parse_tag
from packaging.utils import canonicalize_name, parse_wheel_filename
from packaging.version import Version

from . import declared
from .archives import RefusedError
from .model import Artifact
from .window import DamagedError

# The members that these functions read.
WANTED = re.compile(
    r"[^/]+\.dist-info/(METADATA|WHEEL|entry_points\.txt)|info/(index|paths|link)\.json"
)
LINUX_ONLY = "keel reads Linux artifacts only. Name the Linux build"


def _linux_only(platforms: set[str]) -> None:
    if not any("linux" in platform or platform in ("any", "noarch") for platform in platforms):
        raise RefusedError(f"it is built for {', '.join(sorted(platforms))}, and {LINUX_ONLY}")


def of_wheel_name(artifact: Artifact) -> None:
    """Installers go by the tags in the file's name, where it has them."""
    try:
        artifact.tags = parse_wheel_filename(artifact.path.name)[3]
    except ValueError:
        return
    _linux_only({tag.platform for tag in artifact.tags})


def of_wheel(artifact: Artifact, texts: dict[str, bytes]) -> None:
    """Also of a folder that holds one unpacked wheel."""
    folders = [name.removesuffix("METADATA") for name in texts if name.endswith("/METADATA")]
    if len(folders) != 1:
        if artifact.format == "folder":
            return
        raise DamagedError(f"it has {len(folders)} .dist-info/METADATA files instead of one")

    def text(name: str) -> str:
        return texts.get(folders[0] + name, b"").decode(errors="replace")

    fields = email.message_from_string(text("METADATA"))
    artifact.name = canonicalize_name(fields.get("Name", ""), validate=True)
    artifact.version = str(Version(fields.get("Version", "")))
    artifact.requires_python = str(SpecifierSet(fields.get("Requires-Python", "")))
    artifact.dependencies = declared.from_wheel(fields.get_all("Requires-Dist", []))
    if not artifact.tags:
        lines = email.message_from_string(text("WHEEL")).get_all("Tag", [])
        artifact.tags = frozenset(tag for line in lines for tag in parse_tag(line.strip()))
        if artifact.tags:
            _linux_only({tag.platform for tag in artifact.tags})
    entry_points = configparser.ConfigParser(delimiters="=", interpolation=None, strict=False)
    entry_points.optionxform = str  # type: ignore[assignment,method-assign]
    try:
        entry_points.read_string(text("entry_points.txt"))
    except configparser.Error as error:
        raise DamagedError("its entry_points.txt can't be parsed") from error
    if "console_scripts" in entry_points:
        artifact.scripts = list(entry_points["console_scripts"])


def _field(record: Any, key: str, default: Any, item: type | None = None) -> Any:
    """`record[key]`, which must be of the type of `default`, and hold only `item`s."""
    value: Any = record.get(key) if isinstance(record, dict) else ...
    value = default if value is None else value
    if type(value) is not type(default) or (item and not all(type(v) is item for v in value)):
        raise DamagedError(f"its metadata has no valid {key!r}")
    return value


def of_conda(artifact: Artifact, texts: dict[str, bytes]) -> None:
    if "info/index.json" not in texts:
        raise DamagedError("it has no info/index.json")
    index, paths, link = (
        json.loads(texts.get(f"info/{name}.json", b"{}")) for name in ("index", "paths", "link")
    )
    artifact.name, artifact.version = _field(index, "name", ""), _field(index, "version", "")
    if not (artifact.name and re.fullmatch(r"\w+([.+!]\w+)*", artifact.version, re.ASCII)):
        raise DamagedError("its info/index.json lacks a valid name or version")
    artifact.subdir = _field(index, "subdir", "") or "noarch"
    _linux_only({artifact.subdir})
    artifact.noarch_python = index.get("noarch") == "python"
    artifact.dependencies = [declared.from_conda(d) for d in _field(index, "depends", [], str)]
    entry_points = _field(_field(link, "noarch", {}), "entry_points", [], str)
    artifact.scripts = [line.partition("=")[0].strip() for line in entry_points]
    # A tar stream that stops between two members looks whole.
    for entry in _field(paths, "paths", [], dict):
        name = _field(entry, "_path", "")
        present = name in artifact.files or name in artifact.links
        if not present and entry.get("path_type") != "directory":
            raise DamagedError(f"it lacks {name}, which info/paths.json lists")
