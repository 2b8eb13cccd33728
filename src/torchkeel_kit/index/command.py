"""`keel index`."""

import argparse
import re
from pathlib import Path

from ..errors import InputError
from ..progress import say
from ..terminal import plain
from . import front, intake, site


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("folder", type=Path, metavar="DIR", help="built files, and reports of `keel matrix`")
    add("--out", type=Path, required=True, metavar="SITE", help="the site to make or add to")
    add("--url", default="", help="where SITE is served (default: the browser fills it in)")
    add("--title", default="Packages", help="of the front page (default: %(default)s)")


def run(arguments: argparse.Namespace) -> int:
    folder, url = arguments.folder, arguments.url.rstrip("/")
    if not folder.is_dir():
        raise InputError(f"{folder} is not a folder. Name the one that `keel build` wrote to.")
    if url and not re.fullmatch(r"(https?|file)://\S+", url):
        raise InputError(f"--url: {url!r} is no address. Write it as in https://example.org/site.")
    offers, runs = intake.offers(folder), list(intake.runs(folder))
    if not (offers or runs):
        raise InputError(
            f"{folder} has no wheel, sdist, conda package or matrix report. Run `keel build` first."
        )
    for entry in site.publish(arguments.out, offers, runs, front.Look(arguments.title, url)):
        say(plain(f"added {entry.path}"))
    print(arguments.out / "index.html")
    return 0
