"""The `keel` command. Each subcommand is a subpackage with a `command` module of its own."""

import argparse
import importlib
import importlib.metadata
import sys
import traceback
from collections.abc import Callable, Sequence

from . import children, masking, output
from .errors import KeelError

# A `command` module has `add_arguments(parser)` and `run(arguments) -> exit status`. Only the one
# that is called gets imported, so no command waits for another's dependencies.
COMMANDS = {
    "build": "build a project's wheels and conda packages",
    "port": "build an existing extension, unchanged, for every torch release and Python",
    "develop": "install a project so that an edit takes effect at the next import",
    "audit": "say on which torch releases artifacts load, without running them",
    "matrix": "install artifacts beside each torch release, and run them there",
    "index": "make or extend a static site that pip, uv, conda and pixi install from",
    "export": "lay built packages out for another system, such as Hugging Face's kernels",
    "new": "start a project with one operator for CPU and CUDA, its tests, recipes and CI",
    "path": "print where the kit's CI scripts, CMake package or cibuildwheel settings are",
    "cache": "show what the kit keeps on this machine, or prune it",
    "receipt": "list a project's receipts, or show what one selects",
}


def _parser(called: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="keel",
        description="Build a torch extension once, and prove where it loads.",
        epilog="Exit status: 0 good, 1 the artifact or build is at fault, 2 unusable input.",
    )
    parser.add_argument(
        "--version", action="version", version=importlib.metadata.version("torchkeel-kit")
    )
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, summary in COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary)
        if name == called:
            module = importlib.import_module(f"{__package__}.{name}.command")
            module.add_arguments(command)
            command.set_defaults(run=module.run)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    masking.learn(words)

    def work() -> int:
        arguments = _parser(words[0] if words else "").parse_args(words)
        return int(arguments.run(arguments))

    return reporting_errors(work)


def reporting_errors(work: Callable[[], int]) -> int:
    """The exit status of `work`, which is a whole program.

    An error that it raises becomes one message. Secrets are masked in all that it and its children
    print, and a signal that ends it ends them too.
    """
    with output.masked(), children.ended_on_signal():
        try:
            return work()
        except KeelError as error:
            print(f"keel: error: {error}", file=sys.stderr)
            return error.exit_status
        except OSError as error:
            print(f"keel: error: {error}. Check that path and its free space.", file=sys.stderr)
            return 2
        except Exception:
            traceback.print_exc()
            return 1
