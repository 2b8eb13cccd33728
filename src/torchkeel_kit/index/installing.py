"""The commands that install a project from the site."""

import shlex
from collections.abc import Mapping, Sequence

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from ..artifacts import declared
from .catalogue import Entry

# By project, its entries, newest first.
Projects = Mapping[str, Sequence[Entry]]


def commands(name: str, site: Projects, url: str) -> list[tuple[str, str]]:
    """Each with a label."""
    found = []
    if wheel := next((entry for entry in site[name] if entry.format == "wheel"), None):
        index = f"{url}/simple"
        found += [_pip(wheel, extra, site, index) for extra in ("", *wheel.extras)]
        found.append(("uv", shlex.join(["uv", "pip", "install", "--index", index, name])))
    if any(entry.format == "conda" for entry in site[name]):
        channel = f"{url}/conda"
        channels = ["--override-channels", "-c", channel, "-c", "conda-forge"]
        prepend = shlex.join(["pixi", "workspace", "channel", "add", "--prepend", channel])
        found += [
            ("conda", shlex.join(["conda", "install", *channels, name])),
            ("pixi", f"{prepend} && pixi add {shlex.quote(name)}"),
        ]
    return found


def _pip(wheel: Entry, extra: str, site: Projects, index: str) -> tuple[str, str]:
    """With two indexes, pip takes a name from whichever has it, even if that is a stranger's.

    So it gets what the site lacks first, and is then shown the site alone.
    """
    label = f"pip, with {extra}" if extra else "pip"
    first = _from_elsewhere(wheel, extra, site)
    related = (*site[wheel.name], *site.get(f"{wheel.name}-{extra}", ()))
    if any(word == "other" for entry in related for word, _ in entry.audit.values()):
        label += ", beside a torch built for that GPU"
        first -= {"torch"}  # PyPI's would be the wrong one.
    steps = [sorted(first), ["--index-url", index, wheel.name + (extra and f"[{extra}]")]]
    return label, " && ".join(shlex.join(["pip", "install", *step]) for step in steps if step)


def _from_elsewhere(wheel: Entry, extra: str, site: Projects) -> set[str]:
    """What it needs that the site lacks, directly or through other wheels of the site."""
    found, users, seen = set(), [(wheel, extra)], {(wheel.name, extra)}
    for user, wanted in users:  # It grows as we go.
        for needed in map(Requirement, user.requires):
            if not declared.applies(needed, wanted):
                continue
            name = canonicalize_name(needed.name)
            if wheels := [entry for entry in site.get(name, ()) if entry.format == "wheel"]:
                chosen = next((w for w in wheels if w.version in needed.specifier), wheels[0])
                fresh = {(name, one) for one in ("", *needed.extras)} - seen
                users += [(chosen, one) for _, one in fresh]
                seen |= fresh
            elif name == "torch":
                found.add("torch")  # With no range, so that an installed one stays.
            elif not _is_of_its_project(name, user, needed):
                if "extra" in str(needed.marker):
                    needed.marker = None
                found.add(str(needed))
    return found


def _is_of_its_project(name: str, user: Entry, needed: Requirement) -> bool:
    """Such as its backend or its base package, which may be a stranger's on another index."""
    related = name.startswith(f"{user.name}-") or user.name.startswith(f"{name}-")
    return related and any(spec.operator == "==" for spec in needed.specifier)
