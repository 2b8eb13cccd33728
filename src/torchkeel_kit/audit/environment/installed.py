"""The packages of an environment, from pip's and conda's records of them."""

import ast
import csv
import functools
import importlib.metadata
import json
import os
import posixpath
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from packaging.utils import canonicalize_name

from ...artifacts import elf, layout, metadata, reader
from ...artifacts.model import Artifact
from ...artifacts.window import DamagedError, Window
from .prefix import Prefix

_TORCH_NAME = re.compile(rb"\0(?:lib(?:torch|c10)(?:_[a-z]+)?\.so\0|aoti_torch_|_ZNK?(?:2at|3c10))")


@dataclass(eq=False)
class Installed:
    name: str
    version: str
    # Each file's path as an artifact has it, and the folder that this path starts from.
    files: dict[str, Path]
    root: Path
    # conda's record of it, or its .dist-info.
    record: dict[str, Any] | importlib.metadata.Distribution

    @functools.cached_property
    def libraries(self) -> list[str]:
        return [name for name in self.files if ".so" in name and reader.LIBRARY_NAME.search(name)]

    def may_link_torch(self) -> bool:
        """A quick look. A library that can't be read counts if the package depends on torch."""
        is_damaged = False
        for name in self.libraries:
            try:
                with (self.files[name] / name).open("rb") as stream:
                    if _TORCH_NAME.search(elf.names(Window(stream))):
                        return True
            except (OSError, DamagedError):
                is_damaged = True
        return is_damaged and bool(self.described.torch_requirements)

    @functools.cached_property
    def described(self) -> Artifact:
        """With its metadata alone. Raises InputError."""
        artifact = Artifact(self.root, "wheel", by_name=True)
        with reader.refusing(f"{self.name}=={self.version}"):
            if isinstance(self.record, dict):
                artifact.format = "conda"
                metadata.of_conda_record(artifact, self.record)
            else:
                read = self.record.read_text
                core = read("METADATA") or read("PKG-INFO") or ""
                metadata.of_dist_info(artifact, core.encode(), read("WHEEL") or "")
        return artifact

    @functools.cached_property
    def artifact(self) -> Artifact:
        """Raises InputError."""
        artifact = self.described
        artifact.files = set(self.files)
        artifact.sources = {
            name: functools.partial(_source, root / name)
            for name, root in self.files.items()
            if name.endswith(".py")
        }
        with reader.refusing(artifact.label):
            for name in sorted(self.libraries):
                self._add(artifact, name)
            layout.Layout(artifact).check_size()
        return artifact

    def _add(self, artifact: Artifact, name: str) -> None:
        path = self.files[name] / name
        if not path.is_file():
            raise DamagedError(f"{name} is missing")
        if path.is_symlink():
            target = os.path.relpath(path.resolve(), self.files[name].resolve())
            if target in self.files:
                artifact.links[name] = target
                return
        with path.open("rb") as stream:
            reader.examine(artifact, name, stream, on_disk=True)
        artifact.places[name] = path


def _source(path: Path) -> bytes:
    if path.stat().st_size > reader.LARGEST_SOURCE or not path.is_file():
        raise OSError(f"{path} is too large to read")
    return path.read_bytes()


def of(prefix: Prefix) -> dict[str, Installed]:
    """By name. Where two have one name, it is the one that Python finds."""
    found = {package.name: package for package in _of_conda(prefix)}
    condas = {
        package.root / name
        for package in found.values()
        for name in package.files
        if "-info/" in name
    }
    for site in prefix.sites:
        for folder in sorted([*site.glob("*.dist-info"), *site.glob("*.egg-info")]):
            if not {folder / "METADATA", folder / "PKG-INFO"} & condas and folder.is_dir():
                package = _of_pip(site, folder)
                # pip has replaced conda's files, and left conda's record.
                if package.name not in found or isinstance(found[package.name].record, dict):
                    found[package.name] = package
    return found


def _of_conda(prefix: Prefix) -> Iterator[Installed]:
    for path in sorted(prefix.root.glob("conda-meta/*.json")):
        with reader.refusing(path):
            record = json.loads(path.read_bytes())
            if not isinstance(record, dict) or not isinstance(record.get("files", []), list):
                raise DamagedError("it is no record of a package")
            files = dict.fromkeys(map(str, record.get("files", [])), prefix.root)
            yield Installed(str(record["name"]), str(record["version"]), files, prefix.root, record)


def _of_pip(site: Path, folder: Path) -> Installed:
    distribution = importlib.metadata.Distribution.at(folder)
    name, _, rest = folder.stem.partition("-")
    with reader.refusing(folder):
        rows = csv.reader((distribution.read_text("RECORD") or "").splitlines())
        names = [row[0] for row in rows if row]
        listed = (distribution.read_text("installed-files.txt") or "").splitlines()
        names += (posixpath.normpath(f"{folder.name}/{line}") for line in listed)
        files = dict.fromkeys(names, site)
        if re.search(r'"editable": ?true', distribution.read_text("direct_url.json") or ""):
            for package in _editable(site, names):
                files = {**_files_under(package), **files}
    return Installed(canonicalize_name(name), rest.partition("-")[0], files, site, distribution)


def _editable(site: Path, names: list[str]) -> Iterator[Path]:
    """The source packages that an editable install leads to, by a path or by setuptools' finder."""
    for path in (site / name for name in names if "/" not in name):
        if path.suffix == ".pth":
            lines = path.read_text(errors="replace").splitlines()
            folders = (Path(line) for line in lines if line.startswith("/"))
            yield from (init.parent for top in folders for init in top.glob("*/__init__.py"))
        elif path.name.startswith("__editable__") and path.suffix == ".py":
            for mapping in re.findall(r"^MAPPING\b.*?= (\{.*\})$", path.read_text(), re.MULTILINE):
                yield from map(Path, ast.literal_eval(mapping).values())


def _files_under(package: Path) -> dict[str, Path]:
    paths = (Path(folder, name) for folder, _, names in os.walk(package) for name in names)
    return {path.relative_to(package.parent).as_posix(): package.parent for path in paths}
