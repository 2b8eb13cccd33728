"""Runs a package's setup.py beside a stand-in for torch, to learn what it would compile."""

import json
import os
import shutil
import subprocess
import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import build
import msgspec
from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from ..build import frontend
from ..errors import InputError, KeelError
from ..provenance import Part
from . import stand_in
from .recipes import Recipe
from .toolchain import OLDEST_TORCH, Toolchain

# Scripts that are run with --no-build-isolation take these for granted.
_USUAL = ("numpy", "packaging", "psutil", "wheel")
# Later ones lack pkg_resources.
_SETUPTOOLS = "setuptools>=70.1,<81"
_NOT_NEEDED = {"torch", "torchvision", "pytest-runner", "ninja"}
_OF_CUDA = ("FORCE_CUDA", "CUDA_HOME", "CUDA_PATH")
# What torch gives nvcc. A script may change the list.
_NVCC_FLAGS = [
    *(
        f"-D__CUDA_NO_{name}__"
        for name in ("HALF_OPERATORS", "HALF_CONVERSIONS", "HALF2_OPERATORS")
    ),
    "-D__CUDA_NO_BFLOAT16_CONVERSIONS__",
    "--expt-relaxed-constexpr",
]


class Extension(msgspec.Struct, frozen=True):
    """A setuptools.Extension, and where its library goes in the wheel."""

    name: str
    path: str
    sources: list[str]
    include_dirs: list[str]
    define_macros: list[list[str | int | float | None]]
    undef_macros: list[str]
    extra_compile_args: list[str] | dict[str, list[str]]
    extra_link_args: list[str]
    extra_objects: list[str]
    libraries: list[str]
    library_dirs: list[str]
    nvcc_flags: list[str]
    # Whether the script asked which GPU the machine has.
    for_this_gpu: bool
    cuda: bool = False

    @property
    def needs_cuda(self) -> bool:
        return self.cuda or any(source.endswith(".cu") for source in self.sources)


@dataclass(frozen=True)
class Declared:
    # The package's wheel, with an empty file for each extension.
    wheel: Path
    extensions: list[Extension]
    # The Python packages that the script ran beside.
    builder: list[Part]


class ScriptError(KeelError):
    def __init__(self, output: str) -> None:
        last = "\n".join(output.strip().splitlines()[-15:])
        super().__init__(
            f"the package's setup.py failed:\n{last}\nIf it lacks a Python package or a variable, "
            "name that with --build-requires, or set it."
        )


def _wanted(requirements: Iterable[str]) -> list[str]:
    named = {line: canonicalize_name(Requirement(line).name) for line in requirements}
    kept = {line for line, name in named.items() if name not in _NOT_NEEDED}
    bounded = any(name == "setuptools" and "=" in line for line, name in named.items())
    return sorted({*kept, *_USUAL, "setuptools>=70.1" if bounded else _SETUPTOOLS})


def _without_nvcc(path: str, scratch: Path) -> str:
    """Some scripts build for CUDA whenever they find it."""
    folders = [*map(Path, path.split(os.pathsep))]
    for place, folder in enumerate(folders):
        if (folder / "nvcc").exists():
            folders[place] = scratch / f"bin{place}"
            folders[place].mkdir()
            for program in {*folder.absolute().iterdir()} - {folder.absolute() / "nvcc"}:
                (folders[place] / program.name).symlink_to(program)
    return os.pathsep.join(map(str, folders))


def run(
    top: Path, recipe: Recipe, more: Sequence[str], tools: Toolchain, scratch: Path
) -> Declared:
    """`more` are further requirements of the script, and `scratch` is an empty folder."""
    record = scratch / "extensions.jsonl"
    record.touch()
    shutil.copy(stand_in.__file__, scratch / "sitecustomize.py")
    orders = {"record": str(record), "torch": f"{OLDEST_TORCH}.0", "nvcc_flags": _NVCC_FLAGS}
    variables = {
        **{name: value for name, value in os.environ.items() if name not in _OF_CUDA},
        **tools.variables(),
        **({} if tools.has_cuda else {"PATH": _without_nvcc(tools.variables()["PATH"], scratch)}),
        **frontend.reproducible(),
        **recipe.environment,
        "KEEL_PORT": json.dumps({**orders, **tools.facts(), "machine": tools.architecture}),
        "PYTHONPATH": str(scratch),
    }

    def runner(
        cmd: Sequence[str], cwd: str | None = None, extra_environ: Mapping[str, str] | None = None
    ) -> None:
        done = subprocess.run(
            cmd,
            cwd=cwd,
            env={**variables, **(extra_environ or {})},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            umask=0o022,
            check=False,
        )
        if done.returncode != 0:
            raise ScriptError(done.stdout.decode(errors="replace"))

    def builder(requirements: Iterable[str]) -> build.ProjectBuilder:
        python = frontend.environment(_wanted(requirements)) / "bin" / "python"
        return build.ProjectBuilder(top, str(python), runner)

    try:
        needs = {*build.ProjectBuilder(top).build_system_requires, *recipe.build_requires, *more}
        # setuptools' warnings are for the package's authors.
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            needs |= builder(needs).get_requires_for_build("wheel")
            wheel = Path(builder(needs).build("wheel", scratch))
        lines = record.read_bytes().splitlines()
        extensions = [msgspec.json.decode(line, type=Extension) for line in lines]
    except build.BuildBackendException as error:
        raise (
            error.exception if isinstance(error.exception, KeelError) else ScriptError(str(error))
        ) from error
    except (build.BuildException, InvalidRequirement, msgspec.ValidationError) as error:
        raise InputError(
            f"the package's build settings can't be used: {error}. Correct them."
        ) from error
    distinct = {extension.path: extension for extension in extensions}
    return Declared(wheel, [*distinct.values()], frontend.tools_of(_wanted(needs)))
