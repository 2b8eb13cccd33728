"""Words for sets of minor releases."""

import itertools
from collections.abc import Collection

from .. import releases


def describe(minors: Collection[str]) -> str:
    """Such as "2.9, 2.11 to 2.16"."""
    runs = [
        list(run)
        for inside, run in itertools.groupby(releases.minors(), minors.__contains__)
        if inside
    ]
    return ", ".join(f"{run[0]} to {run[-1]}" if run[2:] else ", ".join(run) for run in runs)


def specifier(minors: Collection[str], *, open_ended: bool) -> str:
    """The narrowest range that admits `minors`. If `open_ended`, the newest covers later ones."""
    known = releases.minors()
    inside = [minor for minor in known if minor in minors]
    between = known[known.index(inside[0]) : known.index(inside[-1])]
    parts = [f">={inside[0]}", *(f"!={minor}.*" for minor in between if minor not in minors)]
    if not (open_ended and inside[-1] == known[-1]):
        major, minor = releases.order(inside[-1])
        parts.append(f"<{major}.{minor + 1}")
    return ",".join(parts)
