"""The index for pip and uv: PEP 503's pages, with PEP 658's metadata and the times of upload."""

from collections.abc import Collection, Iterable
from pathlib import Path

from .catalogue import Entry, by_project
from .pages import render


def pages(entries: Iterable[Entry]) -> dict[str, str]:
    """By path, each project's page and then the list of projects."""
    projects = by_project(entry for entry in entries if entry.format != "conda")
    found = {
        f"simple/{name}/index.html": render("simple.html", title=name, projects=(), entries=own)
        for name, own in projects.items()
    }
    found["simple/index.html"] = render(
        "simple.html", title="Projects", projects=projects, entries=()
    )
    return found


def abandoned(site: Path, current: Collection[str]) -> list[Path]:
    """The pages of projects that have no file left. One that links elsewhere is somebody else's."""
    return [
        page
        for page in site.glob("simple/*/index.html")
        if page.relative_to(site).as_posix() not in current
        and b'<a href="../../files/' in page.read_bytes()
    ]
