"""The packages of a conda environment, as its conda-meta folder has them."""

import json
from dataclasses import dataclass, field
from pathlib import Path


@dataclass(frozen=True)
class Package:
    name: str
    version: str
    build: str
    sha256: str
    licence: str
    # Its unpacked `info` folder, which is not in the environment.
    info: Path
    files: frozenset[str] = field(repr=False)

    @property
    def spec(self) -> str:
        return f"{self.name} =={self.version} {self.build}"


def kept_info(prefix: Path, name: str) -> Path:
    """Where a copy of that folder outlasts the package cache."""
    return prefix / "keel-info" / name


def packages(prefix: Path) -> list[Package]:
    found = []
    for path in sorted(prefix.glob("conda-meta/*.json")):
        record = json.loads(path.read_bytes())
        kept = kept_info(prefix, record["name"])
        info = kept if kept.is_dir() else Path(record.get("extracted_package_dir") or kept, "info")
        facts = (record.get(key) or "" for key in ("name", "version", "build", "sha256", "license"))
        name, version, build, sha256, licence = facts
        files = frozenset(record.get("files", ()))
        found.append(Package(name, version, build, sha256, licence, info, files))
    return found
