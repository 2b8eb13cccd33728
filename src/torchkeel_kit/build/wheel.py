"""Builds one backend's wheel with the pinned toolchain, and gives it its manylinux tag."""

import hashlib
import sys
import zipfile
from collections.abc import Mapping, Sequence
from io import BytesIO
from pathlib import Path

import build
from elftools.elf.elffile import ELFFile
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from uv import find_uv_bin

from .. import cache, index_config, resources
from ..errors import InputError, KeelError
from ..settings import Backend
from . import process, toolchain

# torch brings these, and has loaded them before any extension is.
_TORCH_LIBRARIES = ("libtorch*.so", "libc10*.so")


def build_wheel(backend: Backend, receipt: str, scratch: Path) -> list[Path]:
    if backend.name == "python":
        return [_call_backend(backend.project, {}, {}, scratch)]
    variables = {
        **toolchain.environment(backend.name),
        "KEEL_RECEIPT": receipt,
        "KEEL_PYTHON": sys.executable,
        "Keel_ROOT": str(resources.CMAKE),
    }
    # The folder is kept, so that the next build compiles only what changed.
    name = cache.key(backend.project, receipt, variables["CXX"])
    folder = cache.root() / "builds" / f"{backend.name}-{name}"
    settings = {"build-dir": str(folder), "cmake.define.KEEL_BACKEND": backend.name}
    with cache.locked(folder):
        raw = _call_backend(backend.project, settings, variables, scratch / "raw")
    return [_repair(raw, variables["PATH"], scratch / "repaired")]


def _call_backend(
    project: Path, settings: Mapping[str, str], variables: Mapping[str, str], out: Path
) -> Path:
    def runner(
        cmd: Sequence[str], cwd: str | None = None, extra_environ: Mapping[str, str] | None = None
    ) -> None:
        process.run(cmd, f"building {project}", {**variables, **(extra_environ or {})}, cwd)

    try:
        python = _environment(build.ProjectBuilder(project).build_system_requires)
        builder = build.ProjectBuilder(project, str(python), runner)
        return Path(builder.build("wheel", out, settings))
    except build.BuildBackendException as error:
        raise KeelError(str(error.exception)) from error
    except build.BuildException as error:
        raise InputError(f"{project} can't be built: {error}") from error


def _environment(requires: set[str]) -> Path:
    """A Python with the build's requirements. It is cached, so that the next build is offline."""
    # The kit that is running stands in for the one that a project asks for.
    wanted = sorted(
        r for r in requires if canonicalize_name(Requirement(r).name) != "torchkeel-kit"
    )

    def fill(folder: Path) -> None:
        uv = find_uv_bin()
        create = [uv, "venv", "-q", "--no-project", "--python", sys.executable, folder]
        process.run(create, "creating the build's environment")
        index = [f"--default-index={url}" for url in [index_config.index_url()] if url]
        install = [uv, "pip", "install", "-q", "--python", folder, *index, *wanted]
        process.run(install, "installing the build's requirements")

    name = cache.key(sys.executable, sys.version, *wanted)
    return cache.ensure(cache.root() / "build-tools" / name, fill) / "bin" / "python"


def _repair(raw: Path, path: str, out: Path) -> Path:
    tag = toolchain.manylinux_tag()
    command = [sys.executable, "-m", "auditwheel", "repair", "--plat", tag, "--only-plat"]
    command += [f"--exclude={library}" for library in _TORCH_LIBRARIES]
    process.run([*command, "-w", out, raw], f"repair for {tag}", {"PATH": path}, quiet=True)
    (repaired,) = out.glob("*.whl")
    after = _device_code(repaired)
    for library, digest in _device_code(raw).items():
        if after.get(library) != digest:
            raise KeelError(
                f"auditwheel changed the device code in {library} while bundling a dependency. "
                "Link that dependency statically."
            )
    return repaired


def _device_code(wheel: Path) -> dict[str, tuple[int, str]]:
    """The address and digest of each library's fatbins, which patchelf is known to corrupt."""
    found = {}
    with zipfile.ZipFile(wheel) as archive:
        for name in archive.namelist():
            data = archive.read(name)
            if data.startswith(b"\x7fELF"):
                section = ELFFile(BytesIO(data)).get_section_by_name(".nv_fatbin")
                if section is not None:
                    found[name] = section["sh_addr"], hashlib.sha256(section.data()).hexdigest()
    return found
