"""The commit that a package was built from. An sdist carries it, and so gives the same wheel."""

import gzip
import io
import os
import subprocess
import tarfile
from pathlib import Path

import msgspec

from ..errors import InputError

_FILE = "keel-source.json"


class Source(msgspec.Struct, frozen=True, omit_defaults=True):
    commit: str = ""
    # Whether a file that git tracks differs from that commit.
    modified: bool = False
    # Of the sdist that a port was made from.
    sha256: str = ""


def git(folder: Path, *arguments: str) -> str:
    """What it prints. Nothing if it fails, as it does outside a repository."""
    try:
        done = subprocess.run(["git", "-C", folder, *arguments], capture_output=True, check=True)
    except (OSError, subprocess.CalledProcessError):
        return ""
    return os.fsdecode(done.stdout)


def of_project(root: Path) -> Source:
    if (root / _FILE).is_file():
        try:
            return msgspec.json.decode((root / _FILE).read_bytes(), type=Source)
        except msgspec.DecodeError as error:
            raise InputError(
                f"{root / _FILE} is damaged: {error}. Unpack the sdist again."
            ) from error
    commit = git(root, "rev-parse", "--verify", "HEAD").strip() if git(root, "ls-files") else ""
    changes = commit and git(root, "--no-optional-locks", "status", "--porcelain", "-uno")
    return Source(commit, bool(changes))


def save(source: Source, folder: Path) -> None:
    """For `of_project`, where there is no repository."""
    (folder / _FILE).write_bytes(msgspec.json.encode(source))


def add_to_sdist(sdist: Path, source: Source) -> None:
    packed = io.BytesIO()
    with (
        tarfile.open(sdist) as old,
        gzip.GzipFile(fileobj=packed, mode="wb", mtime=0) as stream,
        tarfile.open(fileobj=stream, mode="w", format=tarfile.PAX_FORMAT) as new,
    ):
        members = old.getmembers()
        added = tarfile.TarInfo(f"{members[0].name.partition('/')[0]}/{_FILE}")
        for member in members:
            if member.name != added.name:
                new.addfile(member, old.extractfile(member) if member.isfile() else None)
        text = msgspec.json.encode(source)
        added.size, added.mtime = len(text), members[0].mtime
        new.addfile(added, io.BytesIO(text))
    sdist.write_bytes(packed.getvalue())
