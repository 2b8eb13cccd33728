"""Internal: results for the terminal. An artifact's text is never taken for markup or controls."""

from collections.abc import Sequence

from rich.console import Console
from rich.table import Table
from rich.text import Text

from .masking import mask

# Some text, and its rich style.
Styled = tuple[str, str]


def plain(text: str, keep: str = "") -> str:
    """`text` without secrets, and with control characters, but for those in `keep`, as escapes.

    The result is also valid in XML.
    """
    return "".join(c if c.isprintable() or c in keep else ascii(c)[1:-1] for c in mask(text))


def _text(console: Console, *parts: str | Styled) -> Text:
    text = Text()
    for words, style in ((part, "") if isinstance(part, str) else part for part in parts):
        shown = plain(words).encode(console.encoding, "backslashreplace").decode(console.encoding)
        text.append(shown, style)
    text.rstrip()
    return text


def line(*parts: str | Styled) -> None:
    """Prints to stdout, in colour if that is a terminal, and never wraps or cuts."""
    console = Console(soft_wrap=True)
    console.print(_text(console, *parts))


def grid(header: Sequence[str], rows: Sequence[Sequence[Styled]], indent: int = 0) -> None:
    console = Console(soft_wrap=True)
    table = Table(box=None, pad_edge=False)
    for title in header:
        table.add_column(_text(console, title))
    for row in rows:
        table.add_row(*(_text(console, cell) for cell in row))
    # As wide as it needs, and without the spaces that would make a terminal wrap its last column.
    for segments in console.render_lines(table, console.options.update_width(1 << 20), pad=False):
        text = Text.assemble(" " * indent, *((part.text, part.style or "") for part in segments))
        text.rstrip()
        console.print(text)
