"""The site's record of every file that it has published. Its pages are made from this alone."""

import html
import json
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime, timezone
from pathlib import Path
from typing import Annotated, Literal

import msgspec
from packaging.requirements import Requirement
from packaging.utils import parse_wheel_filename

from .. import reports
from ..artifacts import metadata
from ..errors import InputError
from ..matrix.results import Status
from ..terminal import plain

SCHEMA = 2
FILE = "catalogue.json"
# What reading a damaged JSON file raises.
DAMAGE = (msgspec.MsgspecError, ValueError, TypeError, KeyError, AttributeError, RecursionError)

Word = Literal["yes", "no", "other", "unknown", "undeclared"]
_Minor = Annotated[str, msgspec.Meta(pattern=r"^[0-9]+\.[0-9]+$")]


@dataclass(frozen=True)
class Run:
    """A cell of `keel matrix`."""

    source: str
    # A minor release. None for an artifact that has nothing to do with torch.
    release: _Minor | None
    torch: str | None
    python: str | None
    # Those that the tests ran on.
    devices: list[str]
    absent_devices: list[str]
    status: Status

    @property
    def setting(self) -> object:
        """A later run with the same setting replaces this one."""
        return self.source, self.release, self.torch, self.python, self.devices, self.absent_devices


@dataclass
class Entry:
    # From the site's top.
    path: Annotated[str, msgspec.Meta(pattern=r"^(files|conda/[\w-]+)/[^./\0][^/\0]*$")]
    format: Literal["wheel", "sdist", "conda"]
    name: Annotated[str, msgspec.Meta(pattern=r"^[^./\0][^/\0]*$")]
    version: str
    sha256: Annotated[str, msgspec.Meta(pattern="^[0-9a-f]{64}$")]
    size: int
    # When it was first published, as `timestamp` writes it.
    uploaded: str = ""
    summary: str = ""
    requires_python: str = ""
    # A wheel's Requires-Dist lines.
    requires: list[str] = field(default_factory=list)
    extras: list[str] = field(default_factory=list)
    metadata_sha256: str = ""
    gpu_targets: list[str] = field(default_factory=list)
    # By minor release, the audit's word and its reason.
    audit: dict[_Minor, tuple[Word, str]] = field(default_factory=dict)
    errors: list[str] = field(default_factory=list)
    runs: list[Run] = field(default_factory=list)
    # Why it was yanked, which may be "". None if it is not.
    yanked: str | None = None

    def __post_init__(self) -> None:
        for line in self.requires:
            Requirement(line)
        if self.format == "wheel":
            parse_wheel_filename(self.file)

    @property
    def file(self) -> str:
        return self.path.rpartition("/")[2]

    @property
    def folder(self) -> str:
        """A conda package's subdir."""
        return self.path.split("/")[-2]

    @property
    def stem(self) -> str:
        """A conda package's NAME-VERSION-BUILD."""
        return re.sub(r"\.(conda|tar\.bz2)$", "", self.file)

    @property
    def release(self) -> str:
        return f"{self.name}=={self.version}"

    @property
    def published(self) -> dict[str, str]:
        """The sha256 of each file that it has in the site."""
        found = {self.path: self.sha256, f"{self.path}.metadata": self.metadata_sha256}
        return {path: digest for path, digest in found.items() if digest}


@dataclass(kw_only=True)
class Catalogue:
    schema: int = SCHEMA
    # Of the front page.
    title: str = "Packages"
    # Where the site is served. If empty, the browser fills it in.
    url: str = ""
    files: list[Entry]
    withdrawn: list[Entry] = field(default_factory=list)


def by_project(entries: Iterable[Entry], key: Callable[[str], str] = str) -> dict[str, list[Entry]]:
    found: dict[str, list[Entry]] = {}
    for entry in sorted(entries, key=lambda entry: entry.name):
        found.setdefault(key(entry.name), []).append(entry)
    return found


def timestamp(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, timezone.utc).strftime("%Y-%m-%dT%H:%M:%S.%fZ")


def load(site: Path) -> Catalogue:
    """Empty for a new site."""
    path = site / FILE
    if not path.exists():
        return Catalogue(files=[])
    try:
        stored = json.loads(path.read_text("utf-8-sig"))
        if msgspec.convert(stored["schema"], Annotated[int, msgspec.Meta(ge=1)]) > SCHEMA:
            raise InputError(
                f"{path} has format version {stored['schema']}, and this keel reads up to "
                f"{SCHEMA}. Install a later torchkeel-kit, from where you got this one."
            )
        catalogue = msgspec.convert(stored, Catalogue)
    except DAMAGE as error:
        cause = plain(f"it has no {error}" if isinstance(error, KeyError) else str(error))
        raise InputError(
            f"{path} is damaged ({cause}). Restore it, or index every release into a new folder."
        ) from error
    if catalogue.schema == 1:
        _from_version_1(catalogue, site)
    return catalogue


def _from_version_1(catalogue: Catalogue, site: Path) -> None:
    """That has no times, no title, and only the names of what a wheel requires."""
    catalogue.schema = SCHEMA
    for entry in catalogue.files:
        # A copy of the site has later times, which never let a file past --exclude-newer.
        path = site / entry.path
        entry.uploaded = timestamp((path if path.exists() else site / FILE).stat().st_mtime)
        with suppress(OSError):
            fields = metadata.core_fields((site / f"{entry.path}.metadata").read_bytes())
            entry.requires = fields.get("requires_dist", [])
    with suppress(OSError, ValueError):
        if title := re.search("<title>(.*?)</title>", (site / "index.html").read_text("utf-8")):
            catalogue.title = html.unescape(title[1])


def dump(catalogue: Catalogue) -> str:
    return reports.as_json(msgspec.to_builtins(catalogue))
