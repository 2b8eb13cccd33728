"""`keel path`."""

import argparse
import sys

from .. import resources

_PATHS = {
    "ci": resources.CI,
    "cmake": resources.CMAKE,
    "cibuildwheel": resources.CIBUILDWHEEL,
    "python": sys.executable,
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", choices=[*_PATHS])


def run(arguments: argparse.Namespace) -> int:
    print(_PATHS[arguments.name])
    return 0
