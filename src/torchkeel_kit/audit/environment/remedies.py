"""What to do about an installed package that a torch breaks."""

import itertools
import shlex
from dataclasses import replace
from pathlib import Path

import unearth
from packaging.requirements import Requirement
from packaging.version import Version

from ...artifacts import metadata, reader
from ...artifacts.model import Artifact
from ...errors import InputError
from ..fetching import Index
from ..subject import Setting, Subject
from ..targets import Target

# Of the later releases, from the newest: how many have their metadata read, and are downloaded.
_MOST_READ, _MOST_AUDITED = 12, 3
_LARGEST = 100 << 20


def find(artifact: Artifact, target: Target, index: Index | None) -> str:
    """`index` is None for a conda package."""
    release = shlex.quote(f"{artifact.name}=={artifact.version.partition('+')[0]}")
    port = f"`keel port {release}`"
    if index is None:
        return f"Ask conda for a build for torch {target.minor}, or build one with {port}."
    try:
        found = _later(artifact, target, index)
    except InputError as error:
        return f"No later release was looked at: {error} Or build it with {port}."
    return found or f"Found no later release that works. Build it for every torch with {port}."


def _later(artifact: Artifact, target: Target, index: Index) -> str | None:
    offers = index.offers(Requirement(artifact.name))
    later = (links for version, links in offers.items() if version > Version(artifact.version))
    wheels = itertools.islice(filter(None, map(index.choose, later)), _MOST_READ)
    described = ((link, *_described(link, index)) for link in wheels)
    declaring = (one for one in described if Subject(one[1]).admits(target.version))
    perhaps = None
    for link, candidate, size in itertools.islice(declaring, _MOST_AUDITED):
        name, loads = shlex.quote(f"{candidate.name}=={candidate.version}"), None
        if size <= _LARGEST:
            # What this machine has was found for the installed release's libraries.
            there = replace(target, on_disk=None)
            loads = Subject(index.read(link), (), Setting(installed=there)).verdict(there).loads
        if loads:
            return f"{candidate.version} works: `pip install {name}`."
        if loads is None and perhaps is None:
            check = f"`keel audit {name} --torch {target.minor}`"
            perhaps = f"{candidate.version} declares that torch, and may work. Check with {check}."
    return perhaps


def _described(link: unearth.Link, index: Index) -> tuple[Artifact, int]:
    """The wheel with its metadata alone, and its size."""
    artifact = Artifact(Path(link.filename), "wheel")
    with index.peek(link) as wheel:
        members = wheel.infolist()
        names = [m.filename for m in members if m.filename.endswith(".dist-info/METADATA")]
        with wheel.open(min(names, key=len)) as stream:
            metadata.of_dist_info(artifact, stream.read(reader.MOST_METADATA))
    return artifact, sum(member.compress_size for member in members)
