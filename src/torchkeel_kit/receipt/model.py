"""Finds and reads receipts."""

from dataclasses import dataclass, replace
from pathlib import Path

from .. import backends, toml_file
from ..errors import InputError
from .catalogue import Catalogue

SCHEMA = 1
DEFAULT = "full"


class _File(toml_file.Model, frozen=True):
    description: str = ""
    extends: str | None = None


@dataclass(frozen=True)
class Receipt:
    name: str
    description: str
    families: tuple[str, ...]
    axes: dict[str, tuple[str, ...]]
    gpu_targets: dict[str, tuple[str, ...]]
    files: tuple[Path, ...]  # this receipt's file, then each that it extends


def shipped(catalogue: Catalogue) -> dict[str, Path]:
    return {path.stem: path for path in sorted(catalogue.receipts.glob("*.toml"))}


def is_path(name: str) -> bool:
    """Whether `name` is the path of a receipt file, and not the name of a project's receipt."""
    return "/" in name or name.lower().endswith(".toml")


def load(name: str, catalogue: Catalogue) -> Receipt:
    """The project's receipt called `name`, or the one in the file `name`."""
    return _read(_find(name, catalogue, Path.cwd()), catalogue, ())


def _find(name: str, catalogue: Catalogue, beside: Path) -> Path:
    if is_path(name):
        path = (beside / Path(name).expanduser()).resolve()
        if not path.is_file():
            raise InputError(f"there is no receipt file {path}. Check the path.")
        return path
    known = {stem.lower(): path for stem, path in shipped(catalogue).items()}
    if name.strip().lower() not in known:
        raise InputError(
            f"no receipt is named {name!r}. {toml_file.suggest(name, known)} "
            "The path of a .toml file also works."
        )
    return known[name.strip().lower()]


def _read(path: Path, catalogue: Catalogue, children: tuple[Path, ...]) -> Receipt:
    top = toml_file.read(path)
    top.check_schema(SCHEMA)
    file = top.parse(_File, also=("schema", "families", "gpu-targets", *catalogue.axes))
    base = _base(top, file.extends, catalogue, (*children, path))

    def chosen(key: str, known: tuple[str, ...], inherited: tuple[str, ...]) -> tuple[str, ...]:
        return top.choices(key, known) if key in top else inherited

    gpus = top.table("gpu-targets")
    gpus.allow_only(backends.GPUS)
    own_targets = {name: gpus.choices(name, backends.GPUS[name].targets) for name in gpus}
    for backend, names in own_targets.items():
        if not names:
            gpus.fail(backend, "empty. Name at least one target, or leave the key out.")
    return replace(
        base,
        name=path.stem,
        description=file.description,
        families=chosen("families", catalogue.families, base.families),
        axes={axis: chosen(axis, known, base.axes[axis]) for axis, known in catalogue.axes.items()},
        gpu_targets={**base.gpu_targets, **own_targets},
        files=(path, *base.files),
    )


def _base(
    top: toml_file.Table, name: str | None, catalogue: Catalogue, chain: tuple[Path, ...]
) -> Receipt:
    """What a key that the file leaves out defaults to: its parent's value, else everything."""
    if name is None:
        targets = {gpu.name: gpu.default_targets for gpu in backends.GPUS.values()}
        return Receipt("", "", catalogue.families, catalogue.axes, targets, ())
    try:
        parent = _find(name, catalogue, top.path.parent)
    except InputError as error:
        top.fail("extends", str(error))
    if parent in chain:
        circle = " -> ".join(path.stem for path in (*chain, parent))
        top.fail("extends", f"these receipts extend each other: {circle}. Remove one link.")
    return _read(parent, catalogue, chain)
