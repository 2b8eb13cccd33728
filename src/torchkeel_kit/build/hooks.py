"""What cibuildwheel runs inside a container. wheels/cibuildwheel.toml says when, and with what."""

import argparse
import os
import platform
import shutil
import sys
import tempfile
from pathlib import Path

from .. import cli, files, provenance, settings
from ..audit.command import check_built
from ..backends import Image
from ..provenance import source
from ..toolchains import host
from . import finish, frontend

_HOST = Path(".keel", "host")
_RECORD = Path(".keel", "record")


def _prepare(arguments: argparse.Namespace, project: settings.Settings) -> None:
    built = project.backends[os.environ["KEEL_BACKEND"]]
    tools = [tool for tool in ("cmake", "ninja") if not shutil.which(tool)]
    wanted = [*frontend.requirements(built.project), *tools]
    frontend.install(Path(sys.executable), wanted)
    if built.backend and built.backend.image is Image.NEEDS_THE_TOOLCHAIN:
        prefix = built.backend.compilers(platform.machine()).prefix
        Path(".keel", built.backend.name).symlink_to(prefix)
    if project.host_requires is not None:
        _HOST.symlink_to(host.install(project.host_requires, platform.machine()))
    _RECORD.mkdir(exist_ok=True)


def _repair(arguments: argparse.Namespace, project: settings.Settings) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        origin = finish.Origin(
            provenance.recorded(_RECORD),
            source.of_project(Path(".keel")),
            platform.machine(),
            os.environ["PATH"],
            _HOST.resolve() if _HOST.exists() else None,
        )
        wheel = finish.wheel(arguments.wheel, origin, Path(scratch))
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
