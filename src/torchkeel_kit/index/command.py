"""`keel index`."""

import argparse
import re
from pathlib import Path

from .. import masking
from ..errors import InputError, KeelError
from ..progress import say
from ..terminal import plain
from . import catalogue, evidence, intake, integrity, site, verification

_RELEASE = "NAME==VERSION"
# The options that work on a site which exists.
_ACTIONS = ("yank", "unyank", "remove", "verify", "refresh")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("folder", nargs="?", type=Path, metavar="DIR", help="built files, and matrix reports")
    add("--out", type=Path, required=True, metavar="SITE", help="the site to make or change")
    add("--url", help="where SITE is served (default: as before, or the browser fills it in)")
    add("--title", help="of the front page (default: as before, or Packages)")
    for option, meaning in (
        ("--yank", "keep this release, or the file of this name, only for those who pin it"),
        ("--unyank", "offer it to everyone again"),
        ("--remove", "withdraw this release, or the file of this name, for good"),
        ("--allow-failed", "publish this release although its audit or its matrix failed"),
    ):
        add(option, action="append", default=[], metavar=_RELEASE, help=meaning)
    add("--reason", metavar="TEXT", help="for --yank; installers and the front page show it")
    add("--verify", action="store_true", help="check every file of the site, and change nothing")
    add("--refresh", action="store_true", help="write the site's pages again")


def run(arguments: argparse.Namespace) -> int:
    folder, out, url = arguments.folder, arguments.out, arguments.url and _public(arguments.url)
    _check(arguments)
    if arguments.verify:
        return _verify(out)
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
    change = site.Change(
        offers,
        found.runs,
        removals=arguments.remove,
        yanks=arguments.yank,
        unyanks=arguments.unyank,
        reason=arguments.reason,
        title=arguments.title,
        url=url,
        afresh=arguments.refresh,
    )
    site.apply(out, change, digests)
    print(out / "index.html")
    return 0


def _check(arguments: argparse.Namespace) -> None:
    out = arguments.out
    actions = [name for name in _ACTIONS if getattr(arguments, name)]
    if out.exists() and not out.is_dir():
        raise InputError(f"--out: {out} is a file. Name a folder for the site.")
    if arguments.reason is not None and not arguments.yank:
        raise InputError(f"--reason says why a release is yanked. Add --yank {_RELEASE}.")
    if not (arguments.folder or actions):
        options = ", ".join(f"--{name}" for name in _ACTIONS)
        raise InputError(f"name a folder of built files to add, or give one of {options}.")
    others = (arguments.folder, arguments.title, arguments.url)
    if arguments.verify and (len(actions) > 1 or others != (None, None, None)):
        raise InputError("--verify changes nothing, so it takes only --out. Run it by itself.")
    if actions and not (out / catalogue.FILE).exists():
        raise InputError(
            f"--{actions[0]}: {out} has no {catalogue.FILE}. Name the site with --out."
        )


def _verify(out: Path) -> int:
    count, faults = verification.verify(out)
    for fault in faults:
        print(plain(fault))
    if faults:
        raise KeelError(
            f"{out} is not as it was published. Restore each package from a backup, or withdraw "
            "it with --remove. Then --refresh writes the pages again."
        )
    print(f"{out}: every page and package is as it was published ({count} checked)")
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
