"""Internal: results for the terminal. An artifact's text is never taken for markup or controls."""

from collections.abc import Sequence

from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

from .masking import mask

# Some text, and its rich style.
Styled = tuple[str, str]


def plain(text: str, keep: str = "") -> str:
    """`text` without secrets, and with control characters, but for those in `keep`, as escapes.

    The result is also valid in XML.
    """
    return "".join(c if c.isprintable() or c in keep else ascii(c)[1:-1] for c in mask(text))


def line(*parts: str | Styled) -> None:
    """Prints to stdout, in colour if that is a terminal, and never wraps or cuts."""
    console = Console(soft_wrap=True)
    text = Text()
    for words, style in ((part, "") if isinstance(part, str) else part for part in parts):
        shown = plain(words).encode(console.encoding, "backslashreplace").decode(console.encoding)
        text.append(shown, style)
    text.rstrip()
    console.print(text)


def grid(header: Sequence[str], rows: Sequence[Sequence[Styled]], indent: str = "") -> None:
    table = [[(title, "bold") for title in header], *rows]
    widths = [
        max(cell_len(plain(text)) for text, _ in column) for column in zip(*table, strict=True)
    ]
    for row in table:
        parts: list[str | Styled] = [indent]
        for cell, width in zip(row, widths, strict=True):
            parts += [cell, " " * (width + 2 - cell_len(plain(cell[0])))]
        line(*parts)
