"""A declared dependency, of a wheel or of a conda package, behind one interface."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name

_LINUX = {"sys_platform": "linux", "platform_system": "Linux", "os_name": "posix"}
_PYTHONS = [f"3.{minor}" for minor in range(10, 16)]


@dataclass(frozen=True)
class Dependency:
    name: str
    # As it was declared.
    text: str
    admits: Callable[[str], bool]
    # A conda build string pattern, such as `cuda*`.
    build: str = ""
    # Whether it has an environment marker.
    conditional: bool = False


def applies(requirement: Requirement, extra: str = "") -> bool:
    """Whether some Python on Linux needs it, when `extra` is asked for."""
    marker, known = requirement.marker, {**_LINUX, "extra": extra}
    return marker is None or any(
        marker.evaluate({**known, "python_version": python, "python_full_version": python})
        for python in _PYTHONS
    )


def from_wheel(line: str) -> Dependency | None:
    """None for what only an extra or another system needs. Raises ValueError."""
    requirement = Requirement(line)
    return _of_requirement(requirement) if applies(requirement) else None


def _of_requirement(requirement: Requirement) -> Dependency:
    # `==2.10.0+cu128` is a pin to 2.10.0; whether the build suits is the binary's to say.
    specifier = SpecifierSet(re.sub(r"\+[\w.]+", "", str(requirement.specifier)))
    return Dependency(
        canonicalize_name(requirement.name),
        f"{requirement.name}{requirement.specifier}",
        lambda version: specifier.contains(version.partition("+")[0], prereleases=True),
        conditional=requirement.marker is not None,
    )


def from_conda(text: str) -> Dependency:
    """Raises ValueError."""
    # Here, so that wheels don't wait for the import.
    from rattler import MatchSpec, Version, VersionSpec

    try:
        spec = MatchSpec(text)
        versions = VersionSpec(spec.version or "*")
        name = str(spec.name.normalized)
    except Exception as error:  # rattler's errors share no base class
        raise ValueError(f"{text!r} is not a conda dependency") from error
    return Dependency(
        name, text, lambda version: versions.matches(Version(version)), str(spec.build or "")
    )


def admit(dependencies: Iterable[Dependency], version: str) -> bool:
    """Whether `version` meets every unconditional line, and one of the conditional ones if any."""
    listed = list(dependencies)
    conditional = [d.admits(version) for d in listed if d.conditional]
    return all(d.admits(version) for d in listed if not d.conditional) and (
        any(conditional) or not conditional
    )
