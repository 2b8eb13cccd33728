"""The tools of a build, exactly enough to install them again."""

import importlib.metadata
import re
from collections.abc import Iterable
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from ..conda import installed
from . import Part, of_conda

# Those that decide the bytes. With the rest, such as certificates, a build would differ by the day.
_DECISIVE = re.compile(
    r".*_linux-\w+|cuda-.*|.*(clang|llvm|dpcpp|intel-cmplr|intel-sycl|rocm).*|lld|cmake|patchelf"
)
# Toolchains that are installed without dependencies.
_ALONE = ("libstdcxx-", "python-", "cuda-libraries-")


def of_conda_folders(toolchains: Iterable[Path], host: Path | None) -> list[Part]:
    """A toolchain's folder is called after it."""
    found = [
        of_conda(package, prefix.name.rsplit("-", 1)[0])
        for prefix in toolchains
        for package in installed.packages(prefix)
        if _DECISIVE.fullmatch(package.name) or prefix.name.startswith(_ALONE)
    ]
    return [*found, *(of_conda(p, "host") for p in (installed.packages(host) if host else ()))]


def of_python(name: str, version: str, spec: str = "") -> Part:
    return Part(name, version, purl=f"pkg:pypi/{name}@{version}", spec=spec)


def of_builder(environment: Path, requirements: Iterable[str]) -> list[Part]:
    """The build's Python requirements, as they are installed in a virtual environment."""
    names = {canonicalize_name(Requirement(line).name) for line in requirements}
    path = [*map(str, environment.glob("lib/python*/site-packages"))]
    found = {
        canonicalize_name(d.name): d.version for d in importlib.metadata.distributions(path=path)
    }
    return [of_python(n, found[n], f"pip:{n}=={found[n]}") for n in sorted(names & {*found})]
