"""`keel index`."""

import argparse
import re
from pathlib import Path

from .. import masking
from ..errors import InputError
from ..progress import say
from . import catalogue, evidence, intake, integrity, site

_RELEASE = "NAME==VERSION"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("folder", nargs="?", type=Path, metavar="DIR", help="built files, and matrix reports")
    add("--out", type=Path, required=True, metavar="SITE", help="the site to make or change")
    add("--url", help="where SITE is served (default: as before, or the browser fills it in)")
    add("--title", help="of the front page (default: as before, or Packages)")
    for option, meaning in (
        ("--remove", "withdraw this release, or the file of this name, for good"),
        ("--allow-failed", "publish this release although its audit or its matrix failed"),
    ):
        add(option, action="append", default=[], metavar=_RELEASE, help=meaning)


def run(arguments: argparse.Namespace) -> int:
    folder, out, url = arguments.folder, arguments.out, arguments.url and _public(arguments.url)
    if out.exists() and not out.is_dir():
        raise InputError(f"--out: {out} is a file. Name a folder for the site.")
    if arguments.remove and not (out / catalogue.FILE).exists():
        raise InputError(f"--remove: {out} has no {catalogue.FILE}. Name the site with --out.")
    if not (folder or arguments.remove):
        raise InputError(f"name a folder of built files to add, or --remove {_RELEASE}.")
    digests, offers, found = integrity.Digests(out), [], evidence.Evidence()
    if folder:
        if not folder.is_dir():
            raise InputError(f"{folder} is not a folder. Name the one that `keel build` wrote to.")
        stored, paths, found = catalogue.load(out), intake.packages(folder), evidence.read(folder)
        if not (paths or found.runs):
            raise InputError(
                f"{folder} has no wheel, sdist, conda package or matrix report. "
                "Run `keel build` first."
            )
        offers = intake.offers(paths, out, stored, digests)
        published = {entry.path for entry in stored.files}
        new = [offer.entry for offer in offers if offer.entry.path not in published]
        evidence.refuse_failed(new, found, arguments.allow_failed)
    site.apply(
        out, site.Change(offers, found.runs, arguments.remove, arguments.title, url), digests
    )
    print(out / "index.html")
    return 0


def _public(url: str) -> str:
    """The address for the page. Where that needs a secret, the reader's browser fills it in."""
    if not re.fullmatch(r"(https?|file)://\S+", url):
        raise InputError(f"--url: {url!r} is no address. Write it as in https://example.org/site.")
    public = masking.without_login(url).rstrip("/")
    if masking.mask(public) != public:
        say("--url holds a token, so the page will show the address that it is opened at instead")
        return ""
    return public
