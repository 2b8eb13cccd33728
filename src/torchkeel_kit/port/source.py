"""Finds the package to port, and makes a copy of it that the build may write to."""

import re
import shutil
import tarfile
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement

from .. import files, toml_file
from ..errors import InputError
from ..progress import say
from . import recipes

MOST_BYTES = 4 << 30
SUFFIXES = (".c", ".cc", ".cpp", ".cxx", ".cu")
_HEADERS = (".h", ".hh", ".hpp", ".cuh", ".inl")
# An earlier build's outputs, and environments.
_LEFT_OUT = shutil.ignore_patterns("__pycache__", "*.cpython-*.so", ".pixi", ".venv", ".tox")
_LEFT_OUT_AT_THE_TOP = ("build", "dist")


@dataclass(frozen=True)
class Source:
    # As the user named it.
    name: str
    # A folder or an sdist, which is only read.
    origin: Path
    recipe: recipes.Recipe

    def unpack(self, into: Path) -> Path:
        """Returns the copy's top folder."""
        top = _copy(self.origin, into) if self.origin.is_dir() else _extract(self.origin, into)
        self.recipe.apply(top)
        _check_kind(self.name, top)
        return top


def find(name: str) -> Source:
    path = Path(name)
    if path.is_file() and path.suffix == ".toml" and path.name != "pyproject.toml":
        return _of_recipe(name, recipes.load(path))
    if path.exists():
        return Source(name, path.resolve(), recipes.NONE)
    try:
        wanted = Requirement(name)
    except InvalidRequirement:
        wanted = None
    if not wanted or wanted.url or name.endswith((".tar.gz", ".zip", ".toml", ".whl")):
        raise InputError(
            f"{name} doesn't exist. Name a folder, an sdist, a recipe or NAME==VERSION."
        )
    recipe = recipes.find(wanted.name)
    if recipe and wanted.specifier.contains(recipe.version):
        return _of_recipe(name, recipe)
    return Source(name, _download(wanted), recipes.NONE)


def _download(wanted: Requirement) -> Path:
    from . import download  # Its imports take a while.

    return download.sdist(wanted)


def _of_recipe(name: str, recipe: recipes.Recipe) -> Source:
    try:
        sdist = _download(Requirement(f"{recipe.name}=={recipe.version}"))
    except InvalidRequirement as error:
        raise InputError(f"{name}: its `name` or `version` is not valid. Correct it.") from error
    if (found := files.sha256(sdist)) != recipe.sha256.lower():
        raise InputError(
            f"{sdist.name} has the SHA-256 {found}, but its recipe says {recipe.sha256}. Check "
            "your index or mirror, or correct the recipe."
        )
    say(f"using the recipe for {recipe.name} {recipe.version}")
    for edit in recipe.edits:
        say(f"it edits {edit.file}: {edit.reason}")
    return Source(name, sdist, recipe)


def _copy(folder: Path, into: Path) -> Path:
    def ignore(parent: str, names: list[str]) -> set[str]:
        def is_ours(path: Path) -> bool:
            circular = path.is_symlink() and Path(parent).resolve().is_relative_to(path.resolve())
            return circular or (path / "pyvenv.cfg").exists() or into.is_relative_to(path)

        outputs = _LEFT_OUT_AT_THE_TOP if Path(parent) == folder else ()
        special = (name for name in names if is_ours(Path(parent, name)))
        return {*outputs, *_LEFT_OUT(parent, names), *special}

    # Links are followed, so that nothing is written through one.
    shutil.copytree(folder, into, ignore=ignore, ignore_dangling_symlinks=True)
    for path in (into, *into.rglob("*")):
        path.chmod(path.stat().st_mode | 0o200)
    return into


def _extract(sdist: Path, into: Path) -> Path:
    def check(size: int) -> None:
        if size > MOST_BYTES:
            raise InputError(
                f"{sdist} unpacks to more than {MOST_BYTES >> 30} GiB. Unpack it yourself, "
                "and name the folder."
            )

    try:
        if sdist.suffix == ".zip":
            with zipfile.ZipFile(sdist) as zipped:
                check(sum(member.file_size for member in zipped.infolist()))
                zipped.extractall(into)
        else:
            with tarfile.open(sdist) as archive:
                total = 0
                for member in archive:
                    check(total := total + member.size)
                    archive.extract(member, into, filter="data")
    except (tarfile.TarError, zipfile.BadZipFile, EOFError) as error:
        reason = "it is no archive of sources" if isinstance(error, tarfile.ReadError) else error
        raise InputError(
            f"{sdist} can't be unpacked: {reason}. Name an sdist or the folder that holds setup.py."
        ) from error
    into.mkdir(exist_ok=True)
    entries = [*into.iterdir()]
    return entries[0] if len(entries) == 1 and entries[0].is_dir() else into


def code(folder: Path) -> Iterator[Path]:
    """Its C, C++ and CUDA files."""
    return (
        p for p in sorted(folder.rglob("*")) if p.suffix in (*SUFFIXES, *_HEADERS) and p.is_file()
    )


def _check_kind(name: str, top: Path) -> None:
    script, project = top / "setup.py", top / "pyproject.toml"
    settings = toml_file.read(project).table("build-system") if project.is_file() else None
    backend = settings.get("build-backend", str, "") if settings else ""
    text = script.read_text("utf-8", "replace") if script.is_file() else ""
    if (top / "CMakeLists.txt").is_file() and not re.search(r"(Cpp|CUDA)Extension", text):
        raise InputError(
            f"{name} is built by CMake alone, and a port needs a setup.py with CppExtension or "
            "CUDAExtension. Write one that lists its sources, or use keel's CMake macros."
        )
    if not text:
        built = f"is built by {backend}, and has" if backend else "has"
        raise InputError(f"{name} {built} no setup.py. Name the folder that holds one.")
    if not any(code(top)):
        raise InputError(
            f"{name} holds no C++ or CUDA. If it is an sdist that left them out, name a checkout "
            "of the repository, with its submodules. A package in pure Python needs no port."
        )
