"""A project's `[tool.keel]` table, as one typed model. docs/kit.md is its reference."""

from dataclasses import dataclass
from pathlib import Path

from packaging.utils import canonicalize_name

from . import backends, toml_file
from .errors import InputError
from .finding_codes import CODES
from .toolchains import host

SCHEMA = 1
# The name, among those of the backends, of a distribution that compiles nothing.
PURE = "python"


class _Keel(toml_file.Model, frozen=True):
    test_command: str = ""
    test_requires: tuple[str, ...] = ()
    waive: tuple[str, ...] = ()
    host_requires: tuple[str, ...] = ()


class _Folders(toml_file.Model, frozen=True):
    project: str = "."
    recipe: str = "recipe"


@dataclass(frozen=True)
class Distribution:
    """One that the project builds. A pure one has no backend."""

    backend: backends.Backend | None
    project: Path
    recipe: Path


@dataclass(frozen=True)
class Settings:
    root: Path
    backends: dict[str, Distribution]
    test_command: str
    test_requires: tuple[str, ...]
    name: str = ""
    # Codes of the audit's findings.
    waive: tuple[str, ...] = ()
    # None lets CMake find the machine's own libraries.
    host_requires: tuple[str, ...] | None = None

    def owns(self, distribution: str) -> bool:
        """Whether `distribution` is this project or a backend of it. Without names, it is."""
        return not (self.name and distribution) or f"{canonicalize_name(distribution)}-".startswith(
            f"{self.name}-"
        )


def here() -> Settings | None:
    """The settings of the project in the current folder, if there is one."""
    return load(Path.cwd()) if Path("pyproject.toml").is_file() else None


def load(project: Path) -> Settings:
    root = project.resolve()
    if not (root / "pyproject.toml").is_file():
        raise InputError(f"{project} has no pyproject.toml. Name the project's top folder.")
    file = toml_file.read(root / "pyproject.toml")
    table = file.table("tool").table("keel")
    table.check_schema(SCHEMA)
    keel = table.parse(_Keel, also=("schema", "backends"))
    for code in keel.waive:
        if code not in CODES:
            table.fail("waive", f"unknown code {code!r}. {toml_file.suggest(code, CODES)}", code)
    listed = table.table("backends")
    listed.allow_only([*backends.ALL, PURE])
    names = [*listed] or [_own_backend(file)]
    return Settings(
        root=root,
        backends={name: _distribution(root, name, listed.table(name)) for name in names},
        test_command=keel.test_command,
        test_requires=keel.test_requires,
        name=canonicalize_name(file.table("project").get("name", str, "")),
        waive=keel.waive,
        host_requires=host_requires(table) if "host-requires" in table else None,
    )


def host_requires(table: toml_file.Table) -> tuple[str, ...]:
    specs = table.get("host-requires", tuple[str, ...], ())
    for spec in specs:
        if not host.SPEC.fullmatch(spec):
            table.fail("host-requires", f"can't use {spec!r}. {host.SPEC_FORM}", spec)
    return specs


def _own_backend(file: toml_file.Table) -> str:
    """What a project that lists no backends builds: a backend's sdist says so to CMake."""
    defines = file.table("tool").table("scikit-build").table("cmake").table("define")
    named = str(defines.values.get("KEEL_BACKEND"))
    return named if named in (*backends.ALL, PURE) else backends.DEFAULT.name


def _distribution(root: Path, name: str, table: toml_file.Table) -> Distribution:
    folders = table.parse(_Folders)
    return Distribution(
        backend=backends.ALL.get(name),
        project=(root / folders.project).resolve(),
        recipe=(root / folders.recipe).resolve(),
    )
