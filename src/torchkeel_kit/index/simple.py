"""The index for pip and uv: PEP 503's pages, with PEP 658's metadata."""

from collections.abc import Iterable, Mapping, Sequence
from urllib.parse import quote

from . import markup
from .catalogue import Entry


def pages(entries: Sequence[Entry]) -> dict[str, str]:
    """By path, each project's page and then the list of projects."""
    listed = [entry for entry in entries if entry.format != "conda"]
    names = sorted({entry.name for entry in listed})
    found = {
        f"simple/{name}/index.html": _page(name, (_link(e) for e in listed if e.name == name))
        for name in names
    }
    found["simple/index.html"] = _page("Projects", ((n, {"href": f"{quote(n)}/"}) for n in names))
    return found


def _link(entry: Entry) -> tuple[str, dict[str, str]]:
    metadata = entry.metadata_sha256 and f"sha256={entry.metadata_sha256}"
    return entry.file, {
        "href": f"../../{quote(entry.path)}#sha256={entry.sha256}",
        "data-requires-python": entry.requires_python,
        # PEP 714 renamed PEP 658's attribute. Installers from before it read the old name.
        "data-core-metadata": metadata,
        "data-dist-info-metadata": metadata,
    }


def _page(title: str, links: Iterable[tuple[str, Mapping[str, str]]]) -> str:
    html, head, body = markup.page(title)
    markup.add(head, "meta", name="pypi:repository-version", content="1.0")
    for text, attributes in links:
        markup.add(body, "a", text, **attributes)
        markup.add(body, "br").tail = "\n"
    return markup.render(html)
