"""A project's catalogue of kernels: the families, axes and templates that receipts choose from."""

import glob
from dataclasses import dataclass
from pathlib import Path

from .. import backends, toml_file
from ..errors import InputError

SCHEMA = 1
LOCATION = Path("csrc", "kernels.toml")
# How far a path has been proved: run on its hardware, run on a stand-in, or only compiled.
STATUSES = ("hardware", "stand-in", "compiled")


class _File(toml_file.Model, frozen=True):
    receipts: str = "receipts"
    include: tuple[str, ...] = ()
    families: tuple[str, ...] = ()


class _Path(toml_file.Model, frozen=True):
    status: str
    on: str = ""


class Kernel(toml_file.Model, frozen=True):
    """A template that is compiled once for each combination of values on its axes."""

    name: str
    family: str | tuple[str, ...]  # it is built only where all of them are
    backend: str | tuple[str, ...]
    header: str
    instantiate: str
    axes: dict[str, tuple[str, ...]]
    needs: str = ""  # an instruction set or GPU target; a kernel that needs none is a portable one

    @property
    def families(self) -> tuple[str, ...]:
        return (self.family,) if isinstance(self.family, str) else self.family

    @property
    def backends(self) -> tuple[str, ...]:
        return (self.backend,) if isinstance(self.backend, str) else self.backend


@dataclass(frozen=True)
class Catalogue:
    path: Path
    receipts: Path
    families: tuple[str, ...]
    axes: dict[str, tuple[str, ...]]
    kernels: tuple[Kernel, ...]
    included: tuple[Path, ...]
    # By backend and path: its `status`, and what it ran `on`.
    paths: dict[str, dict[str, dict[str, str]]]


def of_project(root: Path) -> Catalogue:
    if not (root / LOCATION).is_file():
        raise InputError(
            f"{root} has no receipts, because it has no kernel catalogue at {LOCATION}. "
            "Name the top folder of a project that has one."
        )
    return load(root / LOCATION)


def load(path: Path) -> Catalogue:
    top = toml_file.read(path)
    top.check_schema(SCHEMA)
    listed = top.parse(_File, also=("schema", "axes", "paths", "kernels"))
    axes = {axis: top.table("axes").words(axis) for axis in top.table("axes")}
    included = _included(top, listed.include)
    kernels: dict[str, Kernel] = {}
    for file in (top, *included):
        tables = file.table("kernels")
        for name in tables:
            if name in kernels:
                tables.fail(name, "another file of the catalogue has this kernel. Rename one.")
            kernels[name] = _kernel(name, tables.table(name), listed.families, axes)
    return Catalogue(
        path=path,
        receipts=(path.parent / listed.receipts).resolve(),
        families=listed.families,
        axes=axes,
        kernels=tuple(kernels.values()),
        included=tuple(file.path for file in included),
        paths={name: _paths(top.table("paths").table(name)) for name in top.table("paths")},
    )


def _paths(backend: toml_file.Table) -> dict[str, dict[str, str]]:
    found = {}
    for name in backend:
        table = backend.table(name)
        path = table.parse(_Path)
        if path.status not in STATUSES:
            table.fail("status", f"unknown. {toml_file.suggest(path.status, STATUSES)}")
        if bool(path.on) == (path.status == "compiled"):
            table.fail("on", "a path that has run says what on, and one that has not doesn't.")
        found[name] = {"status": path.status, "on": path.on}
    return found


def _included(top: toml_file.Table, patterns: tuple[str, ...]) -> list[toml_file.Table]:
    """The files that add kernels to the catalogue. Families and axes are declared once, in it."""
    paths = []
    for pattern in patterns:
        found = sorted(glob.glob(pattern, root_dir=top.path.parent))  # noqa: PTH207
        if not found:
            top.fail("include", f"no file matches {pattern!r} in {top.path.parent}.", pattern)
        paths += [(top.path.parent / name).resolve() for name in found]
    files = [toml_file.read(path) for path in dict.fromkeys(paths) if path != top.path.resolve()]
    for file in files:
        file.check_schema(SCHEMA)
        file.allow_only(("schema", "kernels"))
    return files


def _kernel(
    name: str, table: toml_file.Table, families: tuple[str, ...], axes: dict[str, tuple[str, ...]]
) -> Kernel:
    own_axes = {axis: table.choices(axis, axes[axis]) for axis in axes if axis in table}
    kernel = table.parse(Kernel, also=axes, name=name, axes=own_axes)
    if not kernel.families:
        table.fail("family", "empty. Name at least one family.")
    for family in kernel.families:
        if family not in families:
            table.fail("family", f"unknown. {toml_file.suggest(family, families)}", family)
    if not kernel.backends:
        table.fail("backend", "empty. Name at least one backend.")
    for backend in kernel.backends:
        if backend not in backends.ALL:
            table.fail("backend", f"unknown. {toml_file.suggest(backend, backends.ALL)}", backend)
        known = backends.ALL[backend].needs
        if kernel.needs and kernel.needs not in known:
            advice = toml_file.suggest(kernel.needs, known)
            table.fail("needs", f"a {backend} kernel can't need {kernel.needs!r}. {advice}")
    return kernel
