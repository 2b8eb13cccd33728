"""Where a conda package puts its files, and what it pins."""

import re
from collections.abc import Iterator

from ...artifacts.layout import in_site_packages
from ..findings import Finding, finding, some
from ..subject import Subject


def _layout(subject: Subject) -> Iterator[Finding]:
    artifact = subject.artifact
    if artifact.format != "conda":
        return
    inside = {path: found for path in artifact.files if (found := in_site_packages(artifact, path))}
    packages = {found.partition("/")[0] for found in inside.values()}
    # A library for other programs belongs in lib/. One under the Python package's name does not.
    astray = [
        library.path
        for library in artifact.libraries
        if inside
        and library.path not in inside
        and (library.path.partition("/")[0] in packages - {"lib", "bin"} or library.is_module)
    ]
    if astray:
        yield finding(
            "conda-layout",
            f"It installs {some(astray)} outside site-packages, where its Python code won't look, "
            "so those operators are missing. Install them beside the Python code.",
        )
    # The installer moves a top-level site-packages only for `noarch: python`, and nothing else.
    movable = [path for path in inside if path.startswith("site-packages/")]
    fixed = sorted(set(inside) - set(movable))
    if stranded := fixed if artifact.noarch_python else sorted(movable):
        yield finding(
            "conda-layout",
            f"It installs {some(stranded, 1)} where only one Python, or none, looks. Make the "
            "recipe's `noarch` and `python_version_independent` agree with the layout.",
        )
    elif version := next(filter(None, (re.match(r"lib/python(3\.\d+)", p) for p in fixed)), None):
        pins = artifact.requirements_on("python", "python_abi")
        admitted = [f"3.{n}" for n in range(9, 20) if all(p.admits(f"3.{n}.99") for p in pins)]
        if set(admitted) - {version[1]}:
            yield finding(
                "conda-layout",
                f"It installs into {version[0]}, but admits other Pythons. Depend on python_abi.",
            )


def _python_pin(subject: Subject) -> Iterator[Finding]:
    artifact = subject.artifact
    pins = artifact.requirements_on("python_abi") if artifact.format == "conda" else []
    tied = any(
        library.uses_python and not library.name.endswith(".abi3.so")
        for library in artifact.libraries
    )
    if pins and subject.stable and not tied:
        yield finding(
            "conda-python-pin",
            f"It pins {pins[0].text}, but no library of it is tied to one Python. Set "
            "`python_version_independent: true` and ignore the python_abi run export.",
        )


RULES = (_layout, _python_pin)
