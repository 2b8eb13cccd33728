"""Unpacks the wheels of one release, and tells its base package from its backends."""

import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

import msgspec

from ..artifacts import archives, reader
from ..artifacts.model import Artifact
from ..errors import InputError
from ..terminal import plain


@dataclass(frozen=True)
class Runtime:
    major: int
    # None if it is linked statically.
    library: str | None


@dataclass(frozen=True)
class Manifest:
    """What an export needs of a library's manifest."""

    schema: Literal[1]
    backend: Literal["cpu", "cuda", "rocm", "xpu"]
    torch_min: Annotated[str, msgspec.Meta(pattern=r"^[0-9]\.[0-9]+\Z")]
    runtime: Runtime | None = None
    gpu_targets: tuple[str, ...] = ()
    compilers: tuple[str, ...] = ()


@dataclass(frozen=True)
class Wheel:
    artifact: Artifact
    # Where it is unpacked.
    folder: Path
    # The Python package that holds its libraries.
    package: str
    manifests: list[Manifest]

    @property
    def is_base(self) -> bool:
        return (self.folder / self.package / "_loader.py").is_file()


@dataclass(frozen=True)
class Release:
    """The wheels for one architecture."""

    architecture: str
    base: Wheel
    backends: list[Wheel]


def unpack(paths: Sequence[Path], work: Path) -> list[Release]:
    artifacts = {artifact.sha256: artifact for artifact in map(_read, paths)}
    groups: dict[str, list[Wheel]] = {}
    for number, artifact in enumerate(artifacts.values()):
        wheel = _unpack(artifact, work / str(number))
        for architecture in artifact.architectures:
            groups.setdefault(architecture, []).append(wheel)
    releases = [_release(architecture, own) for architecture, own in sorted(groups.items())]
    _check_alike([release.base for release in releases])
    return releases


def _refusal(path: Path, problem: str) -> InputError:
    return InputError(plain(f"{path} {problem}."))


def _read(path: Path) -> Artifact:
    if path.suffix != ".whl":
        raise _refusal(path, "is not a wheel. Name those that `keel build` wrote, as in dist/*.whl")
    artifact = reader.read(path)
    if artifact.defects:
        raise _refusal(path, f"can't be installed: {artifact.defects[0]}. Build it again")
    return artifact


def _unpack(artifact: Artifact, folder: Path) -> Wheel:
    for member in archives.of_wheel(artifact.path):
        if member.stream and not member.name.endswith(".pyc"):
            (folder / member.name).parent.mkdir(parents=True, exist_ok=True)
            with (folder / member.name).open("wb") as copy:
                shutil.copyfileobj(member.stream, copy)
    paths = [p for p in sorted(folder.glob("*/lib/*/*.json")) if p.with_suffix(".so").exists()]
    packages = {path.relative_to(folder).parts[0] for path in paths}
    if len(packages) != 1 or not artifact.architectures or not min(packages).isidentifier():
        raise _refusal(
            artifact.path,
            "doesn't hold one package with libraries of `keel_add_library`. Leave it out, or "
            "build it with `keel build`",
        )
    try:
        manifests = [msgspec.json.decode(path.read_bytes(), type=Manifest) for path in paths]
    except (msgspec.MsgspecError, UnicodeError) as error:
        raise _refusal(
            artifact.path, f"has a manifest that this keel can't read ({error}). Build it again"
        ) from error
    return Wheel(artifact, folder, packages.pop(), manifests)


def _release(architecture: str, wheels: Sequence[Wheel]) -> Release:
    bases, backends = ([w for w in wheels if w.is_base is wanted] for wanted in (True, False))
    if not bases:
        raise _refusal(
            backends[0].artifact.path,
            "has no `_loader.py`. Name the wheel of its base package too, which "
            "`keel_install_loader` gives one",
        )
    base, taken = bases[0], set[str]()
    _check_alike(bases)
    for wheel in (*bases, *backends):
        own = {manifest.backend for manifest in wheel.manifests}
        if wheel.artifact.version != base.artifact.version or not (
            wheel.is_base or {f"{base.package}_{name}" for name in own} == {wheel.package}
        ):
            raise _refusal(wheel.artifact.path, _other_release(base))
        if twice := own & taken:
            raise _refusal(
                wheel.artifact.path, f"is a second build for {min(twice)}. Name only one"
            )
        taken |= own
    return Release(architecture, base, backends)


def _check_alike(bases: Sequence[Wheel]) -> None:
    for wheel in bases:
        if (wheel.package, wheel.artifact.version) != (bases[0].package, bases[0].artifact.version):
            raise _refusal(wheel.artifact.path, _other_release(bases[0]))


def _other_release(base: Wheel) -> str:
    release = f"{base.artifact.name} {base.artifact.version}"
    return f"is not of {release}. A repository holds one release, so name only its wheels"
