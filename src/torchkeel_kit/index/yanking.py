"""`keel index --yank`. A yanked file stays in the site, for those who ask for its version."""

from collections.abc import Iterator, Sequence

from packaging.utils import canonicalize_name

from ..errors import InputError
from ..terminal import plain
from . import identity, selection
from .catalogue import Catalogue, Entry, by_project
from .supply import Supply


def apply(
    catalogue: Catalogue, yanks: Sequence[str], unyanks: Sequence[str], reason: str | None
) -> tuple[list[Entry], list[Entry]]:
    """Returns the entries that are yanked now and were not, and the reverse."""
    hidden = selection.published("--yank", yanks, catalogue)
    shown = selection.published("--unyank", unyanks, catalogue)
    if both := next((entry for entry in hidden if entry in shown), None):
        raise InputError(plain(f"--yank and --unyank both name {both.file}. Leave one out."))
    changed = [e for e in hidden if e.yanked is None], [e for e in shown if e.yanked is not None]
    for entry in hidden:
        entry.yanked = entry.yanked or "" if reason is None else plain(" ".join(reason.split()))
    for entry in shown:
        entry.yanked = None
    return changed


def inherit(added: Sequence[Entry], earlier: Sequence[Entry]) -> None:
    """A new file of a yanked release is yanked too, or it would bring that release back."""
    projects = by_project(earlier, canonicalize_name)
    for entry in added:
        project = projects.get(canonicalize_name(entry.name), ())
        release = [other for other in project if identity.is_of(other, entry.name, entry.version)]
        if release and all(other.yanked is not None for other in release):
            entry.yanked = release[0].yanked


def pinned_by(gone: Sequence[Entry], catalogue: Catalogue, supply: Supply) -> Iterator[Entry]:
    """The packages on offer that only one of the yanked or withdrawn files `gone` would serve."""
    for user in catalogue.files if gone else ():
        needs = supply.needs(user) if user.yanked is None else ()
        for need in needs:
            name = canonicalize_name(need.name)
            lost = (e for e in gone if (canonicalize_name(e.name), e.format) == (name, user.format))
            if any(need.admits(entry.version) for entry in lost) and not any(
                need.admits(entry.version) for entry in supply.candidates(name, user.format)
            ):
                yield user
