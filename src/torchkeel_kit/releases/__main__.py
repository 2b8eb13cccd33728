"""Records torch releases in the kit's data: `python -m torchkeel_kit.releases 2.17`."""

import argparse
import sys

from ..cli import reporting_errors
from ..matrix import recording
from ..matrix.emulation import EMULATED
from .learning import record, record_pythons

parser = argparse.ArgumentParser(prog="python -m torchkeel_kit.releases", description=__doc__)
parser.add_argument("minors", nargs="*", metavar="MINOR", help="a minor release, such as 2.17")
parser.add_argument("--python", help="the Python to pair it with (default: see CONTRIBUTING.md)")
parser.add_argument("--arch", choices=sorted(EMULATED), help="add its facts, under qemu")
parser.add_argument("--cpython", action="store_true", help="record what each CPython exports")


def main() -> int:
    arguments = parser.parse_args()
    if arguments.cpython:
        record_pythons()
    elif not arguments.minors:
        parser.error("name a minor release, or give --cpython")
    for minor in arguments.minors:
        if arguments.arch:
            recording.record(minor, arguments.python, arguments.arch)
        else:
            record(minor, arguments.python)
    return 0


sys.exit(reporting_errors(main))
