"""`keel export`."""

import argparse
import tempfile
from pathlib import Path

from ..errors import InputError
from ..progress import say
from ..terminal import plain
from . import hub, repository, wheels


def add_arguments(parser: argparse.ArgumentParser) -> None:
    systems = parser.add_subparsers(dest="system", required=True, metavar="SYSTEM")
    summary = "lay wheels out as a repository of Hugging Face's `kernels`"
    add = systems.add_parser("hub", help=summary, description=summary).add_argument
    add("artifacts", nargs="+", type=Path, metavar="ARTIFACT", help="the wheels of one release")
    add("--out", type=Path, required=True, metavar="DIR", help="the repository to make or change")
    add(
        "--kernel-version",
        type=int,
        default=1,
        metavar="N",
        help="the major version of its interface, as `get_kernel` takes it (default: 1)",
    )


def run(arguments: argparse.Namespace) -> int:
    if not 0 <= arguments.kernel_version < 1 << 31:
        raise InputError("--kernel-version must be a small whole number, such as 1.")
    if arguments.out.exists() and not arguments.out.is_dir():
        raise InputError(f"--out: {arguments.out} is a file. Name a folder for the repository.")
    with tempfile.TemporaryDirectory(prefix="keel-export-") as work:
        releases = wheels.unpack(arguments.artifacts, Path(work))
        variants = [variant for release in releases for variant in hub.variants(release)]
        written = repository.write(arguments.out, variants, arguments.kernel_version)
    for note in dict.fromkeys(note for release in releases for note in hub.notes(release)):
        say(plain(note))
    for folder in written:
        print(folder)
    return 0
