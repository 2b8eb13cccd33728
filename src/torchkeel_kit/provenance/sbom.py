"""Writes a package's bill of materials in CycloneDX 1.6, and its parts' licences beside it."""

import email
import importlib.metadata
import json
import re
import uuid
from collections.abc import Iterable, Mapping
from email.message import Message
from pathlib import Path
from typing import Any
from urllib.parse import quote

from packaging.licenses import InvalidLicenseExpression, canonicalize_license_expression
from packaging.utils import canonicalize_name

from .. import files
from ..progress import say
from ..terminal import plain
from . import Part, Record
from .source import Source

PLACE = "sboms/keel.cdx.json"
# The property of a tool that installs it again.
SPEC = "keel:install"


def _without_blanks(fields: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in fields.items() if value}


def _licences(words: str) -> list[dict[str, Any]]:
    try:
        return [{"expression": canonicalize_license_expression(words)}] if words else []
    except InvalidLicenseExpression:
        return [{"license": {"name": words}}]


def _hashes(sha256: str) -> list[dict[str, str]]:
    return [{"alg": "SHA-256", "content": sha256}] if sha256 else []


def _properties(pairs: Iterable[tuple[str, str]]) -> list[dict[str, str]]:
    return [{"name": name, "value": value} for name, value in pairs if value]


def _component(part: Part, kind: str, texts: Iterable[str] = ()) -> dict[str, Any]:
    places = [*texts]
    licence = part.licence or (places and f"See {', '.join(places)}") or ""
    properties = [(SPEC, part.spec), *(("keel:license-file", place) for place in places)]
    fields = {"type": kind, "name": part.name, "version": part.version, "purl": part.purl}
    more = {"hashes": _hashes(part.sha256), "licenses": _licences(licence)}
    return _without_blanks({**fields, **more, "properties": _properties(properties)})


def _own_licence(fields: Message, info: Path) -> str:
    classes = [str(line) for line in fields.get_all("Classifier", [])]
    stated = [
        fields.get("License-Expression"),
        *(line.rpartition(" :: ")[2] for line in classes if line.startswith("License ::")),
        str(fields.get("License", "")).strip().partition("\n")[0].replace("UNKNOWN", ""),
        *(f"See {info.name}/licenses/{name}" for name in fields.get_all("License-File", [])),
    ]
    return str(next(filter(None, stated), ""))


def _own(info: Path, source: Source) -> dict[str, Any]:
    fields = email.message_from_string((info / "METADATA").read_text("utf-8"))
    name, version = canonicalize_name(fields["Name"]), str(fields["Version"])
    licence = _own_licence(fields, info)
    if not licence:
        say(f"warning: {name} states no licence. Set `license` under [project].")
    purl = f"pkg:pypi/{name}@{quote(version)}"
    facts = [("keel:source-modified", "true" * source.modified), ("keel:sdist", source.sha256)]
    return _without_blanks(
        {
            **_component(Part(name, version, licence=licence, purl=purl), "library"),
            "bom-ref": purl,
            "pedigree": source.commit and {"commits": [{"uid": source.commit}]},
            "properties": _properties(facts),
        }
    )


def _ship(part: Part, info: Path) -> list[str]:
    """Writes the texts of its licence. Returns their places in the package."""
    if not part.licence and not part.texts:
        say(
            plain(
                f"warning: the package has code of {part.name}, whose licence is not known. Put "
                "its LICENSE file beside that code, or take it from conda-forge with host-requires."
            )
        )
    name = re.sub(r"[^\w.+-]|^\.", "_", f"{part.name}-{part.version or part.sha256[:8]}")
    folder = info / "licenses" / "third-party" / name
    for file, text in part.texts.items():
        folder.mkdir(parents=True, exist_ok=True)
        (folder / file).write_text(text, "utf-8")
    return [(folder / file).relative_to(info.parent).as_posix() for file in sorted(part.texts)]


def write(info: Path, record: Record, source: Source, libraries: Iterable[Path]) -> None:
    """`info` is the .dist-info folder of an unpacked package, which has these `libraries`."""
    own = _own(info, source)
    parts = {(part.name, part.version, part.sha256): part for part in record.parts}
    components = [_component(parts[k], "library", _ship(parts[k], info)) for k in sorted(parts)]
    for path in sorted(libraries):
        place = path.relative_to(info.parent).as_posix()
        components.append(_component(Part(place, sha256=files.sha256(path)), "file"))
    for number, component in enumerate(components, 1):
        component["bom-ref"] = f"part-{number}"
    kit = Part("torchkeel-kit", importlib.metadata.version("torchkeel-kit"))
    tools = {(tool.name, tool.version, tool.spec): tool for tool in (kit, *record.tools)}
    content = {
        "metadata": {
            "component": own,
            "tools": {"components": [_component(tools[k], "application") for k in sorted(tools)]},
        },
        "components": components,
        "dependencies": [{"ref": own["bom-ref"], "dependsOn": [c["bom-ref"] for c in components]}],
    }
    # It has no date, and its number follows from its content: the same build gives the same bytes.
    serial = uuid.uuid5(uuid.NAMESPACE_OID, json.dumps(content)).urn
    head = {"bomFormat": "CycloneDX", "specVersion": "1.6", "serialNumber": serial, "version": 1}
    (info / PLACE).parent.mkdir(exist_ok=True)
    (info / PLACE).write_text(json.dumps({**head, **content}, indent=1) + "\n")
