"""What cibuildwheel runs inside a container. wheels/cibuildwheel.toml says when, and with what."""

import argparse
import os
import platform
import shutil
import sys
import tempfile
from pathlib import Path

from .. import cli, files, settings
from ..audit.command import check_built
from ..backends import Image
from . import frontend, repair


def _prepare(arguments: argparse.Namespace, project: settings.Settings) -> None:
    built = project.backends[os.environ["KEEL_BACKEND"]]
    tools = [tool for tool in ("cmake", "ninja") if not shutil.which(tool)]
    wanted = [*frontend.requirements(built.project), *tools]
    frontend.install(Path(sys.executable), wanted)
    if built.backend and built.backend.image is Image.NEEDS_THE_TOOLCHAIN:
        prefix = built.backend.compilers(platform.machine()).prefix
        Path(".keel", built.backend.name).symlink_to(prefix)


def _repair(arguments: argparse.Namespace, project: settings.Settings) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        wheel = repair.repair(
            arguments.wheel, Path(scratch), platform.machine(), os.environ["PATH"]
        )
        check_built([wheel], project.waive)
        files.copy(wheel, arguments.out / wheel.name)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    hooks = parser.add_subparsers(required=True)
    hooks.add_parser("prepare").set_defaults(hook=_prepare)
    repairing = hooks.add_parser("repair")
    repairing.add_argument("wheel", type=Path)
    repairing.add_argument("out", type=Path)
    repairing.set_defaults(hook=_repair)
    arguments = parser.parse_args()
    arguments.hook(arguments, settings.load(Path(os.environ["KEEL_PROJECT"])))
    return 0


if __name__ == "__main__":
    sys.exit(cli.reporting_errors(main))
