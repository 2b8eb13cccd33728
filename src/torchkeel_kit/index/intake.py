"""Reads built files, and audits them."""

import hashlib
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from packaging.utils import canonicalize_name, canonicalize_version, parse_sdist_filename

from .. import releases, settings
from ..artifacts import archives, metadata, reader
from ..artifacts.model import Artifact
from ..audit import rules
from ..audit.findings import some
from ..audit.loader import Outcome
from ..audit.subject import Subject
from ..errors import InputError
from ..progress import say
from ..terminal import plain
from . import channel
from .catalogue import Catalogue, Entry, Word
from .integrity import Digests

_SDIST = ".tar.gz"
_SUFFIXES = (".whl", ".conda", ".tar.bz2", _SDIST)
_VERDICTS: dict[bool | None, Word] = {True: "yes", False: "no", None: "unknown"}


@dataclass(frozen=True)
class Offer:
    """A file to publish."""

    source: Path
    entry: Entry
    # A wheel's METADATA, which the index serves beside it.
    metadata: bytes = b""
    # What the channel says of a conda package.
    record: dict[str, Any] = field(default_factory=dict)


def packages(folder: Path) -> list[Path]:
    paths = sorted(folder.iterdir())
    return [path for path in paths if path.name.endswith(_SUFFIXES) and path.name[0] != "."]


def offers(paths: Sequence[Path], site: Path, stored: Catalogue, digests: Digests) -> list[Offer]:
    """Of those of `paths` that have something new for the site."""
    withdrawn = {entry.sha256 for entry in stored.withdrawn}
    known = {(entry.file, entry.sha256): entry for entry in stored.files}
    found, artifacts = [], []
    settled: dict[tuple[str, str], list[Path]] = {}
    for path in paths:
        digest = digests.of(path)
        entry = known.get((path.name, digest))
        if digest in withdrawn:
            say(plain(f"leaving out {path}, which was withdrawn"))
        elif entry and _is_settled(entry, site):
            settled.setdefault((entry.name, entry.format), []).append(path)
        elif path.name.endswith(_SDIST):
            found.append(_sdist(path, digest))
        else:
            artifacts.append(reader.read(path))
    # A backend's audit needs its base package.
    named = list(artifacts)
    for artifact in named:  # It grows as we go.
        for dependency in artifact.dependencies:
            named += map(reader.read, settled.pop((dependency.name, artifact.format), ()))
    project = settings.here()
    for artifact in artifacts:
        if artifact.defects:
            raise _unusable(artifact.path, some(artifact.defects, separator="; "))
        offer = _wheel(artifact) if artifact.format == "wheel" else _conda(artifact)
        waived = project.waive if project and project.owns(artifact.name) else ()
        _audit(offer.entry, Subject(artifact, named), waived)
        found.append(offer)
    return found


def _is_settled(entry: Entry, site: Path) -> bool:
    """A newer kit knows more releases of torch, and an error may have been waived since."""
    audited = not entry.errors and (not entry.audit or {*releases.minors()} <= {*entry.audit})
    return audited and all((site / path).exists() for path in entry.published)


def _unusable(path: Path, cause: str) -> InputError:
    return InputError(
        plain(
            f"{path} can't be installed: {cause}. Build it again, and keep the name that the "
            "build gives it."
        )
    )


def _entry(artifact: Artifact, folder: str) -> Entry:
    path, size = f"{folder}/{artifact.path.name}", artifact.path.stat().st_size
    kind: Any = artifact.format
    return Entry(path, kind, artifact.name, artifact.version, str(artifact.sha256), size)


def _wheel(artifact: Artifact) -> Offer:
    fields = metadata.core_fields(artifact.core_metadata)
    entry = _entry(artifact, "files")
    entry.summary = fields.get("summary", "")
    entry.requires_python = artifact.requires_python
    entry.requires = fields.get("requires_dist", [])
    entry.extras = fields.get("provides_extra", [])
    entry.metadata_sha256 = hashlib.sha256(artifact.core_metadata).hexdigest()
    return Offer(artifact.path, entry, artifact.core_metadata)


def _conda(artifact: Artifact) -> Offer:
    path, index = artifact.path, artifact.conda_index
    if not re.fullmatch(r"noarch|linux-[a-z0-9]+", artifact.subdir):
        raise _unusable(path, f"it is for {artifact.subdir}, which is no conda subdir")
    entry = _entry(artifact, f"conda/{artifact.subdir}")
    if entry.stem != (stem := f"{artifact.name}-{artifact.version}-{index['build']}"):
        raise _unusable(path, f"it holds {stem}, which is not what its name says")
    return Offer(path, entry, record=channel.record(path, index, entry))


def _sdist(path: Path, digest: str) -> Offer:
    try:
        name, version = parse_sdist_filename(path.name)
        fields = None
        for member in archives.of_sdist(path):
            if member.stream and re.fullmatch(r"[^/]+/PKG-INFO", member.name):
                fields = metadata.core_fields(member.stream.read(reader.MOST_METADATA))
        if fields is None:
            raise ValueError("it has no PKG-INFO")
    except archives.RefusedError as error:
        raise InputError(plain(f"{path}: {error}.")) from error
    except archives.UNPACK_ERRORS as error:
        raise InputError(
            plain(f"{path} is not a whole sdist: {error}. Build it again, or move it away.")
        ) from error
    held = (
        canonicalize_name(fields.get("name", "")),
        canonicalize_version(fields.get("version", "")),
    )
    if held != (name, canonicalize_version(version)):
        raise _unusable(path, f"it holds {' '.join(held)}, which is not what its name says")
    entry = Entry(f"files/{path.name}", "sdist", name, str(version), digest, path.stat().st_size)
    entry.requires_python = metadata.requires_python(fields) or ""
    return Offer(path, entry)


def _audit(entry: Entry, subject: Subject, waived: tuple[str, ...]) -> None:
    targets = (target for lib in subject.artifact.libraries for target in lib.gpu_targets)
    entry.gpu_targets = list(dict.fromkeys(targets))
    entry.errors = [f"{f.code}: {f.message}" for f in rules.apply(subject, waived) if f.fails]
    for minor, verdict in subject.verdicts.items() if subject.units else ():
        word = _VERDICTS[verdict.loads]
        if verdict.outcome is Outcome.OTHER_BUILD:
            word = "other"
        if word in ("yes", "other") and minor not in subject.declared_minors:
            word = "undeclared"
        entry.audit[minor] = word, verdict.reason or ""
