"""What has gone into a package: code, tools and the source's commit. docs/provenance.md says more.

CMake's install step imports this module with `inputs` and `tools`.
"""

import importlib.metadata
from pathlib import Path

import msgspec

from .. import resources, toml_file, vendor
from ..conda.installed import Package


class Part(msgspec.Struct, frozen=True, omit_defaults=True):
    """Someone's code, or a tool."""

    name: str
    version: str = ""
    sha256: str = ""
    # An SPDX expression, or whatever its package says.
    licence: str = ""
    # The texts of its licence, by file name.
    texts: dict[str, str] = {}
    purl: str = ""
    # Of a tool: what installs it again, for `toolchains.exact`.
    spec: str = ""


class Record(msgspec.Struct):
    parts: list[Part] = []
    tools: list[Part] = []


def recorded(folder: Path) -> Record:
    """All that CMake's install step has left in `folder`."""
    found = [msgspec.json.decode(p.read_bytes(), type=Record) for p in folder.glob("*.json")]
    return Record([p for r in found for p in r.parts], [t for r in found for t in r.tools])


def texts_of(paths: list[Path]) -> dict[str, str]:
    return {path.name: path.read_text("utf-8", "replace") for path in paths if path.is_file()}


def of_conda(package: Package, kind: str = "") -> Part:
    """With a `kind` of environment it is a tool, whose licence doesn't ship."""
    folder = package.info / "licenses"
    texts = {
        "-".join(path.relative_to(folder).parts): path.read_text("utf-8", "replace")
        for path in ([] if kind else sorted(folder.rglob("*")))
        if path.is_file()
    }
    purl = f"pkg:conda/{package.name}@{package.version}?build={package.build}&channel=conda-forge"
    spec = kind and f"{kind}:{package.spec}"
    return Part(package.name, package.version, package.sha256, package.licence, texts, purl, spec)


def of_headers(name: str, version: str | None = None, sha256: str = "") -> Part:
    """By default, the pinned release."""
    pin = vendor.pin(name)
    licence = toml_file.read(resources.PINS).table("licenses").get(name, str, "")
    texts = texts_of([resources.LICENCES / f"{name}.txt"])
    version = pin.version if version is None else version
    return Part(f"{name}-headers", version, sha256 or pin.sha256, licence, texts)


def of_kit() -> Part:
    """Its headers and run-time code."""
    version = importlib.metadata.version("torchkeel-kit")
    return Part("torchkeel-kit", version, "", "Apache-2.0", texts_of([resources.LICENCE]))
