"""Writes one library's generated files, and `plan.cmake`, which tells CMake about them."""

import argparse
import sys
from pathlib import Path

from .. import backends
from ..errors import KeelError
from .plan import Request, write_plan


def main() -> int:
    parser = argparse.ArgumentParser()
    for name in ("name", "file", "version", "torch-min", "architecture", "receipt"):
        parser.add_argument(f"--{name}", default="")
    for name in ("project", "out"):
        parser.add_argument(f"--{name}", type=Path, required=True)
    parser.add_argument("--backend", type=backends.ALL.__getitem__, required=True)
    parser.add_argument("--catalogue", type=Path)
    parts = ("families", "other-families", "kernels", "other-kernels")
    for name in ("uses", "gpu-targets", "compilers", "runtime", *parts):
        parser.add_argument(f"--{name}", nargs="*", default=[])
    try:
        write_plan(Request(**vars(parser.parse_args())))
    except (KeelError, OSError) as error:
        print(error)  # CMake shows stdout as the error; progress on stderr passes through
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
