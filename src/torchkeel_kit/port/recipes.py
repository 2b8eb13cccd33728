"""A recipe: what is known of porting one release of one package. docs/port.md has the format."""

from pathlib import Path

from packaging.utils import canonicalize_name

from .. import resources, settings, toml_file
from ..errors import InputError
from ..finding_codes import CODES

SCHEMA = 1


class Edit(toml_file.Model, frozen=True):
    file: str
    old: str
    new: str
    reason: str


class Recipe(toml_file.Model, frozen=True):
    name: str
    version: str
    sha256: str
    backends: tuple[str, ...] = ()
    build_requires: tuple[str, ...] = ()
    host_requires: tuple[str, ...] = ()
    environment: dict[str, str] = {}  # noqa: RUF012
    # For a dependency that conda-forge names otherwise, or, with "", lacks.
    conda_names: dict[str, str] = {}  # noqa: RUF012
    test_command: str = ""
    test_requires: tuple[str, ...] = ()
    test_needs_gpu: bool = False
    waive: tuple[str, ...] = ()
    edits: tuple[Edit, ...] = ()
    folder: Path = Path()

    def apply(self, folder: Path) -> None:
        for edit in self.edits:
            path = (folder / edit.file).resolve()
            inside = path.is_relative_to(folder.resolve()) and path.is_file()
            text = path.read_bytes() if inside else b""
            if edit.old.encode() not in text:
                raise InputError(
                    f"the recipe of {self.name} edits {edit.file}, which has no {edit.old!r}. "
                    "Correct that edit's `file` or `old`."
                )
            path.write_bytes(text.replace(edit.old.encode(), edit.new.encode()))


# For a package that has none.
NONE = Recipe("", "", "")


def load(path: Path) -> Recipe:
    table = toml_file.read(path)
    table.check_schema(SCHEMA)
    edits = table.table("edit")
    parsed = tuple(edits.table(name).parse(Edit) for name in edits)
    table.choices("backends", ("cpu", "cuda"))
    table.choices("waive", CODES)
    settings.host_requires(table)
    for texts in map(table.table, ("environment", "conda-names")):
        for name in texts:
            texts.get(name, str, "")
    return table.parse(Recipe, also=("schema", "edit"), edits=parsed, folder=path.parent.resolve())


def find(name: str) -> Recipe | None:
    """The kit's own."""
    path = resources.PORTS / f"{canonicalize_name(name)}.toml"
    return load(path) if path.is_file() else None
