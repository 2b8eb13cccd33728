"""A project's `[tool.keel]` table, as one typed model. docs/kit.md is its reference."""

from dataclasses import dataclass
from pathlib import Path

from . import toml_file
from .errors import InputError

SCHEMA = 1
BACKENDS = ("cpu", "cuda", "python")


@dataclass(frozen=True)
class Backend:
    """One distribution that the project builds."""

    name: str
    project: Path
    recipe: Path


@dataclass(frozen=True)
class Settings:
    root: Path
    backends: dict[str, Backend]
    test_command: str
    test_requires: tuple[str, ...]


def load(project: Path) -> Settings:
    root = project.resolve()
    if not (root / "pyproject.toml").is_file():
        raise InputError(f"{project} has no pyproject.toml. Name the project's top folder.")
    keel = toml_file.read(root / "pyproject.toml").table("tool").table("keel")
    keel.check_schema(SCHEMA)
    keel.allow_only(("schema", "backends", "test-command", "test-requires"))
    tables = keel.table("backends")
    tables.allow_only(BACKENDS)
    return Settings(
        root=root,
        backends={name: _backend(root, name, tables.table(name)) for name in [*tables] or ["cpu"]},
        test_command=keel.string("test-command"),
        test_requires=keel.strings("test-requires"),
    )


def _backend(root: Path, name: str, table: toml_file.Table) -> Backend:
    table.allow_only(("project", "recipe"))
    return Backend(
        name=name,
        project=(root / table.string("project", ".")).resolve(),
        recipe=(root / table.string("recipe", "recipe")).resolve(),
    )
