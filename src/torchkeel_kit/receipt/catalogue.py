"""A project's catalogue of kernels: the families, axes and templates that receipts choose from."""

from dataclasses import dataclass
from pathlib import Path

from .. import toml_file
from ..errors import InputError

SCHEMA = 1
LOCATION = Path("csrc", "kernels.toml")


@dataclass(frozen=True)
class Kernel:
    """A template that is compiled once for each combination of values on its axes."""

    name: str
    family: str
    backend: str
    header: str
    instantiate: str
    axes: dict[str, tuple[str, ...]]
    needs: str  # an instruction set or GPU target; a kernel that needs none is a portable one


@dataclass(frozen=True)
class Catalogue:
    path: Path
    receipts: Path
    families: tuple[str, ...]
    axes: dict[str, tuple[str, ...]]
    kernels: tuple[Kernel, ...]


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
    top.allow_only(("schema", "receipts", "families", "axes", "kernels"))
    families = top.strings("families")
    axes = {axis: top.table("axes").words(axis) for axis in top.table("axes")}
    tables = top.table("kernels")
    return Catalogue(
        path=path,
        receipts=(path.parent / top.string("receipts", "receipts")).resolve(),
        families=families,
        axes=axes,
        kernels=tuple(_kernel(name, tables.table(name), families, axes) for name in tables),
    )


def _kernel(
    name: str, table: toml_file.Table, families: tuple[str, ...], axes: dict[str, tuple[str, ...]]
) -> Kernel:
    required = ("family", "backend", "header", "instantiate")
    table.allow_only((*required, "needs", *axes))
    for key in required:
        if key not in table:
            table.fail(key, f"missing. A kernel needs {', '.join(required)}.")
    if table.string("family") not in families:
        table.fail("family", f"unknown. {toml_file.suggest(table.string('family'), families)}")
    return Kernel(
        name=name,
        axes={axis: table.choices(axis, axes[axis]) for axis in axes if axis in table},
        **{key: table.string(key) for key in (*required, "needs")},
    )
