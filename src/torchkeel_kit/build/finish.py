"""Turns what a build tool has made into what is shipped: stripped, repaired and described."""

import json
import re
import tempfile
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime, timezone
from pathlib import Path

import msgspec
from auditwheel.tools import dir2zip, zip2dir
from auditwheel.wheeltools import rewrite_record

from .. import files, provenance, toolchains
from ..conda import installed
from ..provenance import Part, Record, sbom
from ..provenance.source import Source
from . import frontend, process, repair, symbols

# Beside the packages, with a folder for each.
DEBUG = "debug"
# auditwheel puts the start of a bundled library's SHA-256 into its name.
_BUNDLED = re.compile(r"(?P<stem>.+)-(?P<hash>[0-9a-f]{8})(?P<suffix>\.so.*)")


@dataclass(frozen=True)
class Origin:
    """How a package came to be."""

    record: Record
    source: Source
    architecture: str
    # A PATH to binutils and patchelf. None for a package that compiles nothing.
    path: str | None = None
    # The environment of host-requires.
    host: Path | None = None


def _bundled(site: Path, host: Path | None) -> Iterator[Part]:
    packages = installed.packages(host) if host else []
    for library in site.glob("*.libs/*"):
        if named := _BUNDLED.fullmatch(library.name):
            name = named["stem"] + named["suffix"]
            owners = [
                provenance.of_conda(package)
                for package in packages
                for file in package.files
                if host
                and file.endswith(f"/{name}")
                and files.sha256(host / file).startswith(named["hash"])
            ]
            yield from owners or [Part(name, sha256=files.sha256(library))]


def _describe(site: Path, origin: Origin) -> None:
    """Completes the manifests in the unpacked `site`, and writes its bill of materials."""
    libraries = symbols.libraries(site)
    parts = [*origin.record.parts, *_bundled(site, origin.host)]
    for path in filter(Path.is_file, (library.with_suffix(".json") for library in libraries)):
        manifest = json.loads(path.read_bytes())
        if "torch_min" in manifest:
            parts.append(provenance.of_kit())
            for name, used in manifest["headers"].items():
                parts.append(provenance.of_headers(name, used["version"] or "", used["sha256"]))
            manifest["toolchain"] = sorted({tool.spec for tool in origin.record.tools} - {""})
            manifest["source"] = msgspec.to_builtins(origin.source)
            path.write_text(json.dumps(manifest, indent=2) + "\n")
    (info,) = site.glob("*.dist-info")
    sbom.write(info, Record(parts, origin.record.tools), origin.source, libraries)


def _plain_permissions(tree: Path) -> None:
    for path in tree.rglob("*"):
        if not path.is_symlink():
            path.chmod(0o755 if path.stat().st_mode & 0o100 else 0o644)


def pack(tree: Path, target: Path, level: int = zlib.Z_DEFAULT_COMPRESSION) -> Path:
    """As a wheel whose bytes depend on neither the time nor the umask."""
    rewrite_record(tree)
    _plain_permissions(tree)
    date = datetime.fromtimestamp(int(frontend.reproducible()["SOURCE_DATE_EPOCH"]), timezone.utc)
    target.parent.mkdir(parents=True, exist_ok=True)
    dir2zip(tree, target, level, date)
    return target


def wheel(raw: Path, origin: Origin, out: Path) -> Path:
    """Writes it into `out`, and its debug symbols into a folder there."""
    with tempfile.TemporaryDirectory(dir=out) as name:
        work = Path(name)
        if origin.path is not None:
            zip2dir(raw, work / "raw")
            symbols.split(work / "raw", work / DEBUG, origin.architecture, origin.path)
            raw = pack(work / "raw", work / raw.name, zlib.Z_NO_COMPRESSION)
            raw = repair.repair(raw, work / "out", origin.architecture, origin.path, origin.host)
        if (work / DEBUG).exists():
            (out / DEBUG).mkdir(exist_ok=True)
            (work / DEBUG).rename(out / DEBUG / raw.stem)
        zip2dir(raw, work / "tree")
        _describe(work / "tree", origin)
        return pack(work / "tree", out / raw.name)


def _list_again(tree: Path) -> None:
    """Brings a conda package's lists of its files up to date."""
    listing = json.loads((tree / "info" / "paths.json").read_bytes())
    entries = {entry["_path"]: entry for entry in listing["paths"]}
    for path in tree.rglob("*"):
        place = path.relative_to(tree).as_posix()
        if path.is_file() and not path.is_symlink() and not place.startswith("info/"):
            entry = entries.setdefault(place, {"_path": place, "path_type": "hardlink"})
            entry |= {"sha256": files.sha256(path), "size_in_bytes": path.stat().st_size}
    listing["paths"] = [entries[place] for place in sorted(entries)]
    (tree / "info" / "paths.json").write_text(json.dumps(listing, indent=2))
    (tree / "info" / "files").write_text("".join(f"{p}\n" for p in sorted(entries)), "utf-8")


def conda(raw: Path, origin: Origin, out: Path) -> Path:
    """Likewise."""
    cph = toolchains.install("conda-build") / "bin" / "cph"
    with tempfile.TemporaryDirectory(dir=out) as name:
        tree = Path(name, "tree")
        process.run([cph, "extract", raw, "--dest", tree], f"unpacking {raw.name}", quiet=True)
        if origin.path is not None:
            symbols.split(tree, out / DEBUG / raw.stem, origin.architecture, origin.path)
        for info in tree.glob("**/site-packages/*.dist-info"):
            _describe(info.parent, origin)
            rewrite_record(info.parent)
        _plain_permissions(tree)
        _list_again(tree)
        packing = [cph, "create", tree, raw.name, "--out-folder", out]
        process.run(packing, f"packing {raw.name}", quiet=True)
    return out / raw.name
