"""Builds one backend's wheel in the official manylinux image, through cibuildwheel."""

import importlib.metadata
import os
import shutil
import subprocess
import zipfile
from dataclasses import dataclass
from pathlib import Path

from .. import conda, index_config, resources, toolchains
from ..backends import Image
from ..errors import InputError
from ..provenance import source
from ..receipt import model
from . import frontend, process, staging, wheel
from .job import Job

# Where cibuildwheel puts the folder that it is run in.
_INSIDE = Path("/project")


@dataclass(frozen=True)
class Call:
    command: list[str | Path]
    variables: dict[str, str]
    folder: Path


def build_in_container(job: Job, scratch: Path) -> list[Path]:
    if job.backend is None:
        return wheel.build_wheel(job, scratch)
    if job.backend.image is Image.UNUSABLE:
        raise InputError(
            f"the manylinux image has no compiler for {job.name}. Leave --container out: "
            "the pinned toolchain gives the same manylinux tag."
        )
    engine = _engine()
    call = prepare(job, scratch)
    variables = {"CIBW_CONTAINER_ENGINE": engine, **call.variables}
    process.run(call.command, "cibuildwheel", variables, call.folder)
    return sorted(scratch.glob("out/*.whl"))


def _engine() -> str:
    if named := os.environ.get("CIBW_CONTAINER_ENGINE"):
        return named
    for engine in filter(shutil.which, ("docker", "podman")):
        if subprocess.run([engine, "info"], capture_output=True, check=False).returncode == 0:
            return engine
    raise InputError(
        "--container needs Docker or Podman, and neither answers here. Start one, or leave the "
        "option out: the pinned toolchain gives the same manylinux tag."
    )


def prepare(job: Job, scratch: Path) -> Call:
    """Copies the project and the kit to where cibuildwheel takes them from."""
    folder = scratch / "project"
    top = staging.stage(job.root, job.source, folder)
    _pack_kit(folder / ".keel")
    source.save(source.of_project(job.root), folder / ".keel")
    receipt = job.receipt
    if model.is_path(receipt):
        if not Path(receipt).is_relative_to(top):
            raise InputError(f"the container can't see {receipt}. Move that receipt into {top}.")
        receipt = str(_INSIDE / Path(receipt).relative_to(top))
    variables = {
        "KEEL_BACKEND": job.name,
        "KEEL_PROJECT": str(job.root.relative_to(top)),
        "KEEL_RECEIPT": receipt,
        "KEEL_CONDA_CHANNEL": conda.channel(),
        "PIP_INDEX_URL": index_config.index_url() or "",
        **frontend.reproducible(),
    }
    if job.is_addition:
        # It needs its base package, which the container lacks. `keel matrix` takes the two.
        variables["CIBW_TEST_SKIP"] = "*"
    tools = frontend.environment(toolchains.pinned("cibuildwheel"))
    command: list[str | Path] = [tools / "bin" / "cibuildwheel", "--platform", "linux"]
    command += ["--archs", job.architecture]
    command += ["--config-file", resources.CIBUILDWHEEL, "--output-dir", scratch / "out"]
    return Call([*command, folder / job.source.relative_to(top)], variables, folder)


def _pack_kit(folder: Path) -> None:
    """The kit that is running, as a wheel again, whether it is installed or in a checkout."""
    installed = importlib.metadata.distribution("torchkeel-kit")
    stem = f"torchkeel_kit-{installed.version}"
    sources = {
        "torchkeel_kit": resources.PACKAGE,
        **{f"torchkeel_kit/{resources.SHARE}/{n}": resources.ROOT / n for n in resources.SHARED},
    }
    members = {
        Path(name, path.relative_to(top)).as_posix(): path
        for name, top in sources.items()
        for path in (top, *top.rglob("*"))
        if path.is_file() and path.suffix != ".pyc"
    }
    folder.mkdir()
    with zipfile.ZipFile(folder / f"{stem}-py3-none-any.whl", "w", strict_timestamps=False) as kit:
        for name, path in members.items():
            kit.write(path, name)
        for name in ("METADATA", "WHEEL", "entry_points.txt"):
            kit.writestr(f"{stem}.dist-info/{name}", installed.read_text(name) or "")
        record = f"{stem}.dist-info/RECORD"
        kit.writestr(record, "".join(f"{name},,\n" for name in (*kit.namelist(), record)))
