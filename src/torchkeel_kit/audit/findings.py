"""What a rule of the audit reports."""

from collections.abc import Iterable
from dataclasses import dataclass

from ..finding_codes import CODES, ERROR, WARNING


@dataclass(frozen=True)
class Finding:
    code: str
    severity: str
    message: str
    waived: bool = False

    @property
    def fails(self) -> bool:
        return self.severity == ERROR and not self.waived


def finding(code: str, message: str, *, lenient: bool = False) -> Finding:
    """`lenient` makes it a warning, for a fault that need not stop the package from working."""
    return Finding(code, WARNING if lenient else CODES[code], message)


def some(names: Iterable[str], most: int = 3, separator: str = ", ") -> str:
    """The first few of `names`, and a count of the rest."""
    listed = list(dict.fromkeys(names))
    rest = f" and {len(listed) - most} more" if len(listed) > most else ""
    return separator.join(listed[:most]) + rest
