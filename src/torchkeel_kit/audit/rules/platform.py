"""What the binaries need of a machine and a Python, against what the package's tags promise."""

import functools
import importlib.resources
import json
import re
from collections.abc import Iterator
from typing import Any

from ... import releases
from ...artifacts.model import Binary
from .. import demands
from ..findings import Finding, finding, some
from ..subject import Subject

_LEGACY = {
    "manylinux1": "manylinux_2_5",
    "manylinux2010": "manylinux_2_12",
    "manylinux2014": "manylinux_2_17",
}
# What a conda package is taken to run on if it doesn't depend on __glibc.
_CONDA_GLIBC = 17


def _architecture(subject: Subject) -> Iterator[Finding]:
    artifact = subject.artifact
    if promised := artifact.architectures:
        for binary in artifact.binaries:
            if binary.elf.architecture not in promised:
                yield finding(
                    "wrong-architecture",
                    f"{binary.path} is built for {binary.elf.architecture}, but the package is for "
                    f"{some(sorted(promised))}. Build it for that, or correct the package's tag.",
                    lenient=not binary.elf.is_library,
                )
    elif artifact.libraries and (artifact.tags or artifact.subdir):
        yield finding(
            "wrong-architecture",
            f"The package claims to suit any platform, but holds {artifact.libraries[0].path}. "
            "Tag it for the platform that it was built for.",
        )


def _python_tag(subject: Subject) -> Iterator[Finding]:
    tags = subject.artifact.tags
    abis = {tag.abi for tag in tags}
    label = some(sorted({f"{tag.interpreter}-{tag.abi}" for tag in tags}))
    pythons = {python for target in subject.targets.values() for python in target.pythons}
    oldest = demands.oldest_python(subject.artifact, tuple(sorted(pythons, key=releases.order)))
    for library in subject.artifact.libraries if tags else ():
        # Python's import goes by the suffix. dlopen doesn't.
        is_module = library.is_module
        suffix = re.search(r"\.cpython-(\d+t?)-", library.name)
        if suffix and abis != {f"cp{suffix[1]}"}:
            harm = "only that Python can import it" if is_module else "only its name is at fault"
            yield finding(
                "python-tag",
                f"{library.path} is named for cpython-{suffix[1]}, in a wheel tagged {label}; "
                f"{harm}. Build it for the wheel's tag, or tag the wheel for that Python.",
                lenient=not is_module or subject.is_alternative(library),
            )
        elif abis == {"none"} and library.uses_python:
            yield finding(
                "python-tag",
                f"{library.path} uses CPython's C interface, in a wheel tagged {label}. "
                "Tag the wheel abi3, or for one Python.",
                lenient=library.name.endswith(".abi3.so"),
            )
        elif oldest and (later := demands.python_symbols_after(library, oldest)):
            yield finding(
                "python-tag",
                f"{library.path} uses {some(later)}, which Python {oldest} lacks, in a wheel "
                f"tagged {label}. Define Py_LIMITED_API for that Python, or raise the tag.",
                lenient=not subject.always_loads(library),
            )


def _promised_glibc(subject: Subject) -> tuple[int, str] | None:
    """The minor version of the oldest glibc 2 that it claims to run on, and the claim."""
    artifact = subject.artifact
    if artifact.format == "conda":
        lines = artifact.requirements_on("__glibc")
        admitted = (n for n in range(_CONDA_GLIBC, 99) if all(d.admits(f"2.{n}") for d in lines))
        return next(admitted, 99), some(d.text for d in lines) or "a package without __glibc"
    found = []
    for tag in artifact.tags:
        family = tag.platform.partition("_")[0]
        if version := re.match(r"manylinux_2_(\d{1,3})", _LEGACY.get(family, tag.platform)):
            found.append((int(version[1]), version[0]))
    return min(found, default=None)


def _needed_versions(binary: Binary, pattern: str) -> list[str]:
    needs = binary.elf.versions_needed
    return [version for name in needs if re.match(pattern, name) for version in needs[name]]


def _numbers(version: str) -> tuple[int, ...]:
    version = version.replace("GLIBC_ABI_DT_RELR", "GLIBC_2.36")
    return tuple(map(int, re.findall(r"(?<=[_.])\d{1,6}", version)))


def newest_versions(binary: Binary) -> dict[str, str | None]:
    """The newest glibc and libstdc++ symbol versions that it needs."""
    needed = _needed_versions(binary, "")
    found = {}
    for name, prefix in (("glibc", "GLIBC_"), ("glibcxx", "GLIBCXX_"), ("cxxabi", "CXXABI_")):
        newest = max((_numbers(v) for v in needed if v.startswith(prefix)), default=())
        found[name] = ".".join(map(str, newest)) or None
    return found


def _glibc(subject: Subject) -> Iterator[Finding]:
    if promise := _promised_glibc(subject):
        for binary in subject.artifact.binaries:
            needed = newest_versions(binary)["glibc"]
            if needed and releases.order(needed)[:2] > (2, promise[0]):
                yield finding(
                    "glibc-too-new",
                    f"{binary.path} needs glibc {needed}, but {promise[1]} promises to run on "
                    f"2.{promise[0]}. Build against that glibc, or raise the promise.",
                    lenient=subject.is_alternative(binary),
                )


@functools.cache
def _policies() -> dict[int, Any]:
    """auditwheel's symbol versions for each manylinux_2_N."""
    file = importlib.resources.files("auditwheel") / "policy" / "manylinux-policy.json"
    policies = (p for p in json.loads(file.read_text()) if p["name"].startswith("manylinux_2_"))
    return {int(p["name"].rpartition("_")[2]): p["symbol_versions"] for p in policies}


def _libstdcxx(subject: Subject) -> Iterator[Finding]:
    promise = _promised_glibc(subject)
    # A conda environment has its own libstdc++.
    if promise is None or subject.artifact.format == "conda":
        return
    policies = _policies()
    policy = policies[max((n for n in policies if n <= promise[0]), default=min(policies))]
    for binary in subject.artifact.binaries:
        allowed = policy.get(binary.elf.architecture)
        if allowed:
            names = {f"{prefix}_{number}" for prefix in allowed for number in allowed[prefix]}
            needed = _needed_versions(binary, r"lib(stdc\+\+|gcc_s)\.so")
            if beyond := sorted(set(needed) - names, key=_numbers, reverse=True):
                yield finding(
                    "libstdcxx-too-new",
                    f"{binary.path} needs {some(beyond)}, which {promise[1]} doesn't allow. "
                    "Build with that tag's toolchain, or raise the tag.",
                    lenient=subject.is_alternative(binary),
                )


RULES = (_architecture, _python_tag, _glibc, _libstdcxx)
