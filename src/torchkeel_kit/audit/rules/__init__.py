"""A rule is a function from a Subject to findings. A new one goes in its module's RULES."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import replace

from ..findings import Finding
from ..subject import Subject
from . import conda, linking, package, platform, process, torch_range

_RULES: tuple[Callable[[Subject], Iterator[Finding]], ...] = (
    *package.RULES,
    *torch_range.RULES,
    *platform.RULES,
    *linking.RULES,
    *process.RULES,
    *conda.RULES,
)


def apply(subject: Subject, waived: Collection[str]) -> list[Finding]:
    """Errors first."""
    found = [replace(f, waived=f.code in waived) for rule in _RULES for f in rule(subject)]
    return sorted(found, key=lambda finding: not finding.fails)
