"""The *variants* of a repository of `kernels`: a folder for each kind of torch that it serves.

That library imports a variant's `__init__.py` under the `id` in its `metadata.json`. Ours hands on
the names of the package, which lies beside it as in site-packages, so that each library still finds
those that its wheel bundled.
"""

import base64
import hashlib
import json
import re
import shutil
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from .. import files, releases
from ..artifacts import metadata
from ..errors import InputError
from ..terminal import plain
from . import imports
from .wheels import Manifest, Release, Wheel

HEADER = '"""Written by `keel export hub`."""\n'
_INIT = """
from . import {package} as _package
from .{package} import *


def __getattr__(name):
    return getattr(_package, name)


def __dir__():
    return dir(_package)
"""
# Of a .dist-info, the licences and the bill of materials stay.
_LEFT_OUT = re.compile(
    r"[^/]+$|[^/]+(\.data/|/_pyinstaller/|\.dist-info/(RECORD|WHEEL|entry_points\.txt)$)"
)
# All that `kernels` lets every backend depend on, by distribution.
_DEPENDENCIES = {"apache-tvm-ffi": "tvm-ffi", "einops": "einops", "helion": "helion"}


@dataclass(frozen=True)
class Variant:
    name: str
    backend: str
    # The base package first.
    wheels: list[Wheel]


def _kernel(base: Wheel) -> str:
    return base.package.strip("_").lower().replace("_", "-")


def variants(release: Release) -> Iterator[Variant]:
    _check(release)
    for wheel in (release.base, *release.backends):
        wheels = [release.base] if wheel is release.base else [release.base, wheel]
        floors = (manifest.torch_min for one in wheels for manifest in one.manifests)
        torch = max(floors, key=releases.order).replace(".", "")
        for backend, manifest in {m.backend: m for m in wheel.manifests}.items():
            for build in _builds(manifest, wheel):
                name = f"torch-stable-abi{torch}-{build}-{release.architecture}-linux"
                yield Variant(name, backend, wheels)


def _check(release: Release) -> None:
    base = release.base
    if not re.fullmatch(r"[a-z][-a-z0-9]*[a-z0-9]", _kernel(base)):
        raise InputError(
            plain(
                f"`kernels` takes no name like {base.package}. Use two or more of a to z and 0-9."
            )
        )
    tops = (path for wheel in (base, *release.backends) for path in wheel.folder.iterdir())
    names = {path.name.removesuffix(".py") for path in tops}
    if found := [*imports.absolute(base.folder / base.package, names)]:
        more = f" and {len(found) - 1} more" if found[1:] else ""
        raise InputError(
            plain(
                f"{base.artifact.path} imports itself by name, at {found[0]}{more}. `kernels` "
                "loads it under another name, so write `from . import ...`, and build it again."
            )
        )


def _builds(manifest: Manifest, wheel: Wheel) -> list[str]:
    """`kernels` takes CUDA or ROCm X.0 for any X.Y, and oneAPI only for the very same X.Y."""
    runtime = manifest.runtime
    if manifest.backend == "cpu":
        return ["cpu"]
    if manifest.backend == "cuda":
        if runtime and runtime.library:
            return [f"cu{runtime.major}0"]
        known = (releases.release(minor).cuda for minor in releases.minors())
        first = runtime.major if runtime else 12
        last = max(first, *(releases.order(version)[0] for version in known if version))
        return [f"cu{major}0" for major in range(first, last + 1)]
    if manifest.backend == "rocm" and runtime:
        return [f"rocm{runtime.major}0"]
    oneapi = re.search(r"IntelLLVM (\d{4})\.(\d)\b", " ".join(manifest.compilers))
    if manifest.backend == "xpu" and oneapi:
        return [f"xpu{oneapi[1]}{oneapi[2]}"]
    raise InputError(
        plain(f"{wheel.artifact.path} doesn't record its runtime. Build it with `keel build`.")
    )


def _architectures(targets: Sequence[str], backend: str) -> list[str]:
    """`kernels` refuses a GPU that a variant's list lacks, and takes any if there is no list."""
    if backend == "rocm" and not any("generic" in target for target in targets):
        return [target.partition(":")[0] for target in targets]
    found = [re.fullmatch(r"(sm|compute)_(\d+)(\d[af]?)", target) for target in targets]
    if backend != "cuda" or not all(found):
        return []
    return [f"{m[2]}.{m[3]}{'+PTX' * (m[1] == 'compute')}" for m in found if m]


def _licence(base: Wheel) -> str | None:
    fields = metadata.core_fields(base.artifact.core_metadata)
    # The older field may hold a licence's whole text.
    found = fields.get("license_expression") or fields.get("license", "")
    return found if found and "\n" not in found else None


def fill(folder: Path, variant: Variant, kernel_version: int) -> None:
    base = variant.wheels[0]
    for wheel in variant.wheels:
        _copy(wheel, base.package, folder)
    (folder / "__init__.py").write_text(HEADER + _INIT.format(package=base.package), "utf-8")
    digests = {
        path.relative_to(folder).as_posix(): base64.b64encode(
            bytes.fromhex(files.sha256(path))
        ).decode()
        for path in sorted(folder.rglob("*"))
        if path.is_file()
    }
    unique = hashlib.sha256(json.dumps(digests).encode()).hexdigest()[:12]
    manifests = (m for w in variant.wheels for m in w.manifests if m.backend == variant.backend)
    targets = [*dict.fromkeys(target for m in manifests for target in m.gpu_targets)]
    architectures = _architectures(targets, variant.backend)
    needed = {one.name for wheel in variant.wheels for one in wheel.artifact.dependencies}
    described = {
        "name": _kernel(base),
        "id": f"_{base.package}_{variant.backend}_{unique}",
        "version": kernel_version,
        "license": _licence(base) or "NOASSERTION",
        "python-depends": [word for name, word in _DEPENDENCIES.items() if name in needed],
        "backend": {"type": variant.backend, **({"archs": architectures} if architectures else {})},
        "digest": {"algorithm": "sha256", "files": digests},
    }
    (folder / "metadata.json").write_text(json.dumps(described, indent=2) + "\n", "utf-8")


def _copy(wheel: Wheel, package: str, folder: Path) -> None:
    """A backend's libraries go into the base package, at the depth that they had in their own."""
    for path in filter(Path.is_file, wheel.folder.rglob("*")):
        name = path.relative_to(wheel.folder).as_posix()
        if name.startswith(f"{wheel.package}/lib/"):
            name = package + name.removeprefix(wheel.package)
        elif _LEFT_OUT.match(name) or (
            wheel.package != package and name.startswith(f"{wheel.package}/")
        ):
            continue
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, folder / name)


def notes(release: Release) -> Iterator[str]:
    """What whoever publishes the repository should know."""
    wheels = (release.base, *release.backends)
    needed = {one.name for wheel in wheels for one in wheel.artifact.dependencies}
    if others := needed - {"torch", *_DEPENDENCIES, *(wheel.artifact.name for wheel in wheels)}:
        names = ", ".join(sorted(others))
        yield f"warning: `kernels` can't ask for {names}, so tell your users to install that"
    if not _licence(release.base):
        yield "warning: the wheel names no licence. Set `license` in the project's pyproject.toml"
    if {manifest.backend for wheel in wheels for manifest in wheel.manifests} == {"cpu"}:
        yield 'there is only a CPU variant, so a torch that is built for a GPU needs backend="cpu"'
