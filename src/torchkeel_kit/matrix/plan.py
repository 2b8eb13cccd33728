"""Decides what is installed with what, and beside which torch and Python."""

import fnmatch
import re
import sys
from collections.abc import Sequence
from dataclasses import dataclass

from packaging import tags
from packaging.specifiers import SpecifierSet

from .. import index_config, releases
from ..artifacts import declared, layout, sonames
from ..artifacts.model import Artifact
from ..errors import InputError
from . import conda_forge, emulation, pypi

PYPI, CONDA_FORGE = "pypi", "conda-forge"
LATEST = "latest"
_ENDS = ("oldest", "newest")
_PYTHONS = [f"3.{minor}" for minor in range(10, 16)]


@dataclass(frozen=True)
class Torch:
    """A torch that a source has."""

    # A version, or `2.17.*` for a release that the kit has no facts on.
    version: str
    # The Pythons that it is built for, the preferred one first.
    pythons: tuple[str, ...]
    # The name of a conda build.
    build: str = ""

    @property
    def minor(self) -> str:
        return releases.minor_of(self.version)


@dataclass(frozen=True)
class Job:
    """One environment: artifacts, each after those it depends on, beside one torch or none."""

    artifacts: tuple[Artifact, ...]
    source: str
    torch: Torch | None
    python: str

    @property
    def emulated(self) -> str | None:
        return emulation.needed(self.artifacts)


@dataclass(frozen=True)
class Skip:
    artifact: Artifact
    source: str
    minor: str
    reason: str


def parse_releases(text: str) -> list[str]:
    words = [word.strip() for word in text.split(",")]
    for word in words:
        if word not in ("all", LATEST, *_ENDS) and not re.fullmatch(
            r"\d+\.\d+(\.\d+)?", word, re.ASCII
        ):
            raise InputError(
                f"--torch: {word!r} is not a release. Write all, oldest, newest, latest or "
                "releases such as 2.10, with commas between."
            )
    return list(dict.fromkeys(words))


def groups(artifacts: Sequence[Artifact]) -> list[list[Artifact]]:
    """Sets of artifacts that depend on each other, each artifact after those it depends on."""
    found: list[list[Artifact]] = []
    for artifact in artifacts:
        _check(artifact, artifacts)
        group = [*layout.required(artifact, artifacts), artifact]
        for other in list(found):
            names = {member.name: member for member in other}
            clash = any(names.get(member.name, member) is not member for member in group)
            if set(other) & set(group) and not clash:
                found.remove(other)
                group = list(dict.fromkeys([*other, *group]))
        found.append(group)
    return found


def _check(artifact: Artifact, others: Sequence[Artifact]) -> None:
    if artifact.format not in ("wheel", "conda"):
        raise InputError(f"{artifact.path} can't be installed. Name a wheel or a conda package.")
    if not any(_suits(artifact, python) for python in _PYTHONS):
        raise InputError(
            f"{artifact.path} is not for this machine with any CPython from {_PYTHONS[0]} on. "
            "Run the matrix on the platform that it is built for."
        )
    named = {other.name: other for other in layout.required(artifact, others)}
    for dependency in artifact.dependencies:
        other = named.get(dependency.name)
        if other and not dependency.admits(other.version):
            raise InputError(
                f"{artifact.path} needs {dependency.text}, but {other.path} is version "
                f"{other.version}. Name files of one build."
            )
        # What an index holds under the name of an unpublished project is a stranger's.
        is_base = artifact.name.startswith(f"{dependency.name}-")
        pinned = dependency.admits(artifact.version) and not dependency.admits("9999")
        if is_base and pinned and not other and dependency not in artifact.torch_requirements:
            raise InputError(
                f"{artifact.path} needs {dependency.text} of its own project, which keel won't "
                "take from an index. Name that file as well."
            )


def _suits(artifact: Artifact, python: str) -> bool:
    if artifact.format == "conda":
        wanted = artifact.requirements_on("python", "python_abi")
        return artifact.subdir in ("noarch", conda_forge.subdir()) and all(
            dependency.admits(python) or dependency.admits(f"{python}.99") for dependency in wanted
        )
    version, abi = releases.order(python), f"cp{python.replace('.', '')}"
    # None stands for this machine's.
    platforms = [tag.platform for tag in artifact.tags] if emulation.needed([artifact]) else None
    supported = {
        *tags.cpython_tags(version, [abi], platforms),
        *tags.compatible_tags(version, abi, platforms),
    }
    in_range = SpecifierSet(artifact.requires_python).contains(f"{python}.99")
    return in_range and bool(supported & artifact.tags)


def admits(artifact: Artifact, group: Sequence[Artifact], torch: Torch) -> bool:
    """Whether `torch` is in the range that `artifact` and those it depends on declare."""
    members = [artifact, *layout.required(artifact, group)]
    version = torch.version.replace("*", "0")
    return all(declared.admit(member.torch_requirements, version) for member in members)


def _offered(source: str, build: str) -> list[Torch]:
    """Every patch that the source has, oldest first."""
    known = {minor: releases.release(minor) for minor in releases.minors()}
    if source == PYPI:
        return [
            Torch(f"{minor}.{patch}", (release.python, *release.pythons))
            for minor, release in known.items()
            for patch in range(releases.order(release.version)[2] + 1)
        ]
    found = []
    for version, builds in conda_forge.torch_builds(build).items():
        if re.fullmatch(r"\d+\.\d+\.\d+", version):
            release = known.get(releases.minor_of(version))
            preferred = [release.python] if release and release.python in builds else []
            pythons = (*preferred, *sorted(builds, key=releases.order))
            found.append(Torch(version, pythons, builds[pythons[0]]))
    return sorted(found, key=lambda torch: releases.order(torch.version))


def _python(artifacts: Sequence[Artifact], pythons: Sequence[str]) -> str | None:
    return next((p for p in pythons if all(_suits(artifact, p) for artifact in artifacts)), None)


def _needs_other_build(artifact: Artifact, torch: Torch) -> bool:
    wanted = artifact.torch_requirements
    if any(not fnmatch.fnmatch(torch.build, d.build) for d in wanted if d.build.endswith("*")):
        return True
    for_gpu = artifact.requirements_on("pytorch-gpu") or _needs_cuda(artifact)
    return bool(for_gpu) and torch.build.startswith("cpu")


def _needs_cuda(artifact: Artifact) -> bool:
    libraries = [library for unit in layout.Layout(artifact).units() for library in unit]
    return bool(libraries) and all("libtorch_cuda.so" in lib.elf.needed for lib in libraries)


def _vendor_build(artifact: Artifact, torch: Torch) -> str | None:
    """The GPU that PyPI's torch is not built for, if none of its libraries can load without it."""
    if not torch.build and torch.minor in releases.minors():
        recorded = (name for name in artifact.architectures if releases.has(torch.minor, name))
        lacks_cuda = any(not releases.release(torch.minor, name).cuda for name in recorded)
        if lacks_cuda and _needs_cuda(artifact):
            return "cuda"
    libraries = artifact.libraries
    tied = libraries and all(any(map(sonames.OTHER_BUILD.match, b.elf.needed)) for b in libraries)
    return libraries[0].device if tied and libraries[0].device in ("rocm", "xpu") else None


def _obstacle(
    artifact: Artifact, group: Sequence[Artifact], torch: Torch, index: str | None
) -> str | None:
    members = [*layout.required(artifact, group), artifact]
    for kind in filter(None, (_vendor_build(member, torch) for member in members)):
        if torch.build and kind not in torch.build:
            return f"it needs a torch built for {kind}; choose one with --torch-build"
        if not (torch.build or index or kind in (index_config.index_url() or "")):
            return f"it needs a torch built for {kind}; name an index of those with --index"
    if torch.build and emulation.needed(members):
        return "it is emulated, which takes PyPI's torch"
    if torch.build and any(_needs_other_build(member, torch) for member in members):
        kind = torch.build.partition("_")[0]
        return f"it needs another build of torch than {kind}; choose one with --torch-build"
    if _python(members, torch.pythons) is None:
        return "no Python suits both it and this torch"
    return None


def for_group(
    group: list[Artifact], words: Sequence[str], source: str, build: str, index: str | None
) -> list[Job | Skip]:
    if not any(artifact.libraries or artifact.torch_requirements for artifact in group):
        python = _python(group, ["{}.{}".format(*sys.version_info), *_PYTHONS])
        if python is None:
            raise InputError(f"no Python suits {group[-1].path} and what it depends on.")
        return [Job(tuple(group), source, None, python)]
    offered = _offered(source, build)
    if LATEST in words:
        latest = pypi.latest_torch(index) if source == PYPI else offered[-1].version
        words = [latest if word == LATEST else word for word in words]
    # For each artifact, the torches that it runs beside. A release named outright is run even
    # outside the declared range.
    chosen: dict[Torch, list[Artifact]] = {}
    skips = []
    for artifact in group:
        in_range = {t.minor: t for t in offered if admits(artifact, group, t)}
        possible = [t for t in in_range.values() if not _obstacle(artifact, group, t, index)]
        ends = possible or [*in_range.values()]
        if not ends and set(words) & set(_ENDS):
            raise InputError(
                f"{source} has no torch in the range that {artifact.path} declares. "
                "Name releases with --torch to run it outside that range."
            )
        for word in _expand(words, ends, offered):
            torch = in_range.get(word) or _named(word, offered, source)
            minor = releases.minor_of(word)
            if torch is None:
                reason: str | None = f"{source} has no torch {word}"
            elif word not in words and not admits(artifact, group, torch):
                reason = "outside the declared range"
            else:
                reason = _obstacle(artifact, group, torch, index)
            if torch and not reason:
                chosen.setdefault(torch, []).extend([*layout.required(artifact, group), artifact])
            else:
                skips.append(Skip(artifact, source, minor, reason or ""))
    jobs = []
    for torch in sorted(chosen, key=lambda torch: releases.order(torch.minor)):
        members = tuple(artifact for artifact in group if artifact in chosen[torch])
        python = _python(members, torch.pythons)
        if python is None:
            reason = "no Python suits all that is installed together"
            skips += [Skip(artifact, source, torch.minor, reason) for artifact in members]
        else:
            jobs.append(Job(members, source, torch, python))
    return [*jobs, *skips]


def _expand(words: Sequence[str], ends: Sequence[Torch], offered: Sequence[Torch]) -> list[str]:
    found = []
    for word in words:
        if word == "all":
            found += [torch.minor for torch in offered]
        else:
            found.append(ends[-_ENDS.index(word)].minor if word in _ENDS else word)
    return list(dict.fromkeys(found))


def _named(word: str, offered: Sequence[Torch], source: str) -> Torch | None:
    for torch in reversed(offered):
        if word in (torch.version, torch.minor):
            return torch
    if source != PYPI:
        return None
    # The index may know releases that the kit doesn't.
    return Torch(word if word.count(".") == 2 else f"{word}.*", offered[-1].pythons)
