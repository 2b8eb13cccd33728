"""The commands that install a project from the site, and only those that it can serve."""

import shlex
from dataclasses import dataclass, field

from .catalogue import Entry
from .supply import LackingError, Supply


@dataclass
class Instructions:
    # Each with a label.
    commands: list[tuple[str, str]] = field(default_factory=list)
    # Why a command is left out.
    gaps: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class _Choice:
    entry: Entry
    # What to ask an installer for.
    request: str
    from_elsewhere: set[str]


def instructions(name: str, supply: Supply, url: str) -> Instructions:
    found, index, channel = Instructions(), f"{url}/simple", f"{url}/conda"

    def choose(kind: str, extra: str = "") -> _Choice | None:
        try:
            return _choose(name, kind, extra, supply)
        except LackingError as error:
            what = f"extra {extra}" if extra else {"conda": "conda package"}.get(kind, kind)
            found.gaps.append(f"Its {what} needs {error}, which this site doesn't offer.")
            return None

    if wheel := choose("wheel"):
        found.commands.append(_pip(wheel, "", supply, index))
        for extra in wheel.entry.extras:
            if choice := choose("wheel", extra):
                found.commands.append(_pip(choice, extra, supply, index))
        uv = ["uv", "pip", "install", "--index", index, wheel.request]
        found.commands.append(("uv", shlex.join(uv)))
    if package := choose("conda"):
        channels = ["--override-channels", "-c", channel, "-c", "conda-forge"]
        prepend = shlex.join(["pixi", "workspace", "channel", "add", "--prepend", channel])
        found.commands += [
            ("conda", shlex.join(["conda", "install", *channels, package.request])),
            ("pixi", f"{prepend} && pixi add {shlex.quote(package.request)}"),
        ]
    return found


def _choose(name: str, kind: str, extra: str, supply: Supply) -> _Choice | None:
    """The best release that the site can serve whole. It is named if an installer would pass it."""
    rivals = supply.candidates(name, *(("wheel", "sdist") if kind == "wheel" else (kind,)))
    errors = []
    for entry in rivals:
        if entry.format == kind and extra in ("", *entry.extras):
            pin = "" if entry.version == rivals[0].version else f"=={entry.version}"
            request = f"{name}{extra and f'[{extra}]'}{pin}"
            try:
                return _Choice(entry, request, supply.from_elsewhere(entry, extra))
            except LackingError as error:
                errors.append(error)
    if errors:
        raise errors[0]
    return None


def _pip(choice: _Choice, extra: str, supply: Supply, index: str) -> tuple[str, str]:
    """With two indexes, pip takes a name from whichever has it, even if that is a stranger's.

    So it gets what the site lacks first, and is then shown the site alone.
    """
    label, first = f"pip, with {extra}" if extra else "pip", choice.from_elsewhere
    related = (choice.entry, *supply.candidates(f"{choice.entry.name}-{extra}", "wheel"))
    if any(word == "other" for entry in related for word, _ in entry.audit.values()):
        label += ", beside a torch built for that GPU"
        first -= {"torch"}  # PyPI's would be the wrong one.
    steps = [sorted(first), ["--index-url", index, choice.request]]
    return label, " && ".join(shlex.join(["pip", "install", *step]) for step in steps if step)
