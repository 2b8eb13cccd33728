"""What to do about an installed package that a torch breaks."""

import functools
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
from ..dependencies.following import Reading
from ..dependencies.on_index import OnIndex
from ..fetching import Index, OfflineError
from ..subject import Setting, Subject
from ..targets import Target

# Of the later releases, from the newest: how many have their metadata read, and are downloaded.
_MOST_READ, _MOST_AUDITED = 12, 3
_LARGEST = 100 << 20


class Remedies:
    def __init__(self, python: str, reading: Reading) -> None:
        self._python, self._reading = python, reading
        # The first failure to reach the index. It is not tried again.
        self.offline: InputError | None = None

    @functools.cached_property
    def _index(self) -> Index:
        return Index(self._python)

    def find(self, artifact: Artifact, target: Target) -> str:
        release = shlex.quote(f"{artifact.name}=={artifact.version.partition('+')[0]}")
        port = f"`keel port {release}`"
        if artifact.format == "conda":
            return f"Ask conda for a build for torch {target.minor}, or build one with {port}."
        if self.offline is None:
            try:
                none = f"Found no later release that works. Build it for every torch with {port}."
                return self._later(artifact, target) or none
            except OfflineError as error:
                self.offline = self.offline or error
            except InputError as error:
                return f"A later release could not be read: {error} Or build it with {port}."
        return f"Try a later release, or build it for every torch with {port}."

    def _later(self, artifact: Artifact, target: Target) -> str | None:
        index = self._index
        offers = index.offers(Requirement(artifact.name))
        later = (links for version, links in offers.items() if version > Version(artifact.version))
        wheels = itertools.islice(filter(None, map(index.choose, later)), _MOST_READ)
        described = ((link, *_described(link, index)) for link in wheels)
        declaring = (one for one in described if Subject(one[1]).admits(target.version))
        perhaps = None
        for link, candidate, size in itertools.islice(declaring, _MOST_AUDITED):
            name = shlex.quote(f"{candidate.name}=={candidate.version}")
            loads = self._loads(index.read(link), target) if size <= _LARGEST else None
            if loads:
                return f"{candidate.version} works: `pip install {name}`."
            if loads is None and perhaps is None:
                check = f"Check with `keel audit {name} --torch {target.minor}`."
                perhaps = f"{candidate.version} declares that torch, and may work. {check}"
        return perhaps

    def _loads(self, candidate: Artifact, target: Target) -> bool | None:
        # What this machine has was found for the installed release's libraries.
        there = replace(target, on_disk=None)
        setting = Setting(installed=there)
        beside = OnIndex(self._index, candidate, (), setting)
        imports = functools.partial(self._reading.verdict, beside)
        return Subject(candidate, (), replace(setting, imports=imports)).verdict(there).loads


def _described(link: unearth.Link, index: Index) -> tuple[Artifact, int]:
    """The wheel with its metadata alone, and its size."""
    artifact = Artifact(Path(link.filename), "wheel")
    with index.peek(link) as wheel:
        members = wheel.infolist()
        names = [m.filename for m in members if m.filename.endswith(".dist-info/METADATA")]
        with wheel.open(min(names, key=len)) as stream:
            metadata.of_dist_info(artifact, stream.read(reader.MOST_METADATA))
    return artifact, sum(member.compress_size for member in members)
