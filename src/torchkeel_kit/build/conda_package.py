"""Builds one backend's conda package from its recipe, with a pinned conda-build."""

import os
import shutil
import subprocess
from pathlib import Path

from .. import cache, conda
from ..errors import InputError
from ..settings import Backend
from . import process, toolchain


def build_conda(backend: Backend, receipt: str, scratch: Path) -> list[Path]:
    if not (backend.recipe / "meta.yaml").is_file():
        raise InputError(
            f"{backend.recipe} has no meta.yaml. Name the folder of the conda recipe as `recipe` "
            f"in [tool.keel.backends.{backend.name}]."
        )
    tools = toolchain.install("conda-build")
    # Always the same folder, so that the compiler cache sees the same paths.
    work = cache.root() / "conda-build" / backend.name
    with cache.locked(work):
        shutil.rmtree(work, ignore_errors=True)
        try:
            recipe = _stage(backend.recipe, work / "source")
            command = [tools / "bin" / "conda-build", recipe, "--output-folder", scratch]
            command += ["--croot", work / "root", "--no-build-id", "--package-format", "2"]
            command += ["--override-channels", "--channel", conda.channel()]
            # `keel matrix` tests the package, beside more torch releases than a recipe can.
            command += ["--no-test", "--no-anaconda-upload", "--zstd-compression-level", "12"]
            variables = {
                "PATH": f"{tools / 'bin'}{os.pathsep}{os.environ.get('PATH', os.defpath)}",
                "KEEL_RECEIPT": receipt,
                "KEEL_CACHE": str(cache.root()),
                "KEEL_CONDA_CHANNEL": conda.channel(),
            }
            process.run(command, f"conda-build of {backend.recipe}", variables, quiet=True)
        finally:
            shutil.rmtree(work, ignore_errors=True)
    return sorted(scratch.glob("*/*.conda"))


def _stage(recipe: Path, into: Path) -> Path:
    """The recipe, in a copy of its repository that lacks what git ignores.

    conda-build copies a recipe's whole source folder, environments and build outputs included.
    """

    def git(folder: Path, *arguments: str) -> str:
        command = ["git", "-C", str(folder), *arguments]
        return os.fsdecode(subprocess.run(command, capture_output=True, check=True).stdout)

    try:
        top = Path(git(recipe, "rev-parse", "--show-toplevel").rstrip("\n"))
        names = git(top, "ls-files", "-z", "--cached", "--others", "--exclude-standard")
    except (OSError, subprocess.CalledProcessError):
        return recipe
    for name in filter(None, names.split("\0")):
        source, target = top / name, into / name
        target.parent.mkdir(parents=True, exist_ok=True)
        if source.is_symlink() or source.is_file():
            shutil.copy2(source, target, follow_symlinks=False)
        elif source.is_dir():  # a submodule
            shutil.copytree(source, target, symlinks=True, ignore=shutil.ignore_patterns(".git"))
    staged = into / recipe.relative_to(top)
    return staged if staged.is_dir() else recipe
