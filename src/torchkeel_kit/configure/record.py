"""Runs at install, for `_keel_record_inputs`. Writes whose code the build read to KEEL_RECORD."""

import os
import subprocess
import sys
from pathlib import Path

import msgspec

from ..provenance import Record, inputs, tools


def _read_by_ninja(ninja: str, build: Path) -> list[Path]:
    def lines(*tool: str) -> list[str]:
        return os.fsdecode(subprocess.check_output([ninja, "-t", *tool], cwd=build)).splitlines()

    found = [line.strip() for line in lines("deps") if line.startswith(" ")]
    return [build / name for name in {*found, *lines("inputs", "--no-shell-escape", "all")}]


def main(build: str, project: str, maker: str, compiler: str, host: str, known: str) -> None:
    by_recipe = "CONDA_BUILD" in os.environ
    toolchain = Path(os.environ.get("BUILD_PREFIX" if by_recipe else "KEEL_TOOLCHAIN", "/"))
    # A vendor's compiler has its own headers and runtimes beside it.
    folders = [*filter(None, known.split(";")), str(Path(compiler).resolve().parents[1])]
    top = os.environ.get("SRC_DIR" if by_recipe else "KEEL_SOURCE") or project
    places = inputs.Places(
        Path(top), Path(build), Path(host) if host else None, toolchain, [*map(Path, folders)]
    )
    # conda-build asks CMake for makefiles.
    rules = Path(build).glob("**/CMakeFiles/*.dir/**/*.d")
    by_ninja = Path(build, "build.ninja").exists()
    read = _read_by_ninja(maker, Path(build)) if by_ninja else inputs.in_rules(rules, Path(build))
    record = Record(inputs.parts(read, places), tools.of_conda_folders([toolchain], places.host))
    Path(os.environ["KEEL_RECORD"], f"{os.getpid()}.json").write_bytes(msgspec.json.encode(record))


if __name__ == "__main__":
    main(*sys.argv[1:])
