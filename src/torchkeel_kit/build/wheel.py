"""Builds one backend's wheel with the pinned toolchain, and its sdist."""

import os
import platform
import re
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path

from .. import cache, provenance, resources
from ..provenance import source, tools
from ..toolchains.compilers import Compilers
from . import finish, frontend
from .job import Job

# Compilers and linkers read these themselves, so neither CMake nor ninja sees them change.
_UNSEEN = re.compile(
    r"CPATH|C(PLUS)?_INCLUDE_PATH|LIBRARY_PATH|LD_RUN_PATH|COMPILER_PATH|GCC_EXEC_PREFIX"
    r"|SOURCE_DATE_EPOCH|CCC_OVERRIDE_OPTIONS|ICP?XCFG|NVCC_\w+|(PTXAS|CUDAFE|NVVM)_FLAGS|HIP_PATH"
)


def is_a_setting(variable: str) -> bool:
    """Whether the configure step or a compiler reads it. No such variable holds an address."""
    return bool(
        _UNSEEN.fullmatch(variable)
        or re.fullmatch(r"KEEL_(\w+_(TARGETS|DIR)|LAZY|CACHE)", variable)
    )


def kit_variables(job: Job) -> dict[str, str]:
    """What every build is told: where the kit that is running is, the receipt and the libraries."""
    return {
        # By its date, the default, a compiler that CI has installed anew never matches the store.
        "CCACHE_COMPILERCHECK": os.environ.get("CCACHE_COMPILERCHECK") or "content",
        # With debug information, the build's folder would be a part of each key.
        "CCACHE_NOHASHDIR": "1",
        **({"CCACHE_RECACHE": "1", "SCCACHE_RECACHE": "1"} if job.clean else {}),
        "KEEL_RECEIPT": job.receipt,
        "KEEL_PYTHON": sys.executable,
        "Keel_ROOT": str(resources.CMAKE),
        "KEEL_HOST_PREFIX": str(job.host or ""),
        **({"CMAKE_TOOLCHAIN_FILE": str(resources.CMAKE / "KeelHost.cmake")} if job.host else {}),
    }


def recording(folder: Path) -> dict[str, str]:
    """What a build that is to be shipped is told besides. `finish` strips its libraries."""
    folder.mkdir()
    return {"KEEL_RECORD": str(folder), "SKBUILD_INSTALL_STRIP": "false"}


@dataclass(frozen=True)
class Configuration:
    """How CMake builds a job with the pinned toolchain."""

    variables: dict[str, str]
    # scikit-build-core's.
    settings: dict[str, str]
    # What the objects of a build folder depend on, and neither CMake nor ninja would notice.
    key: str


def configure(job: Job, compilers: Compilers) -> Configuration:
    variables = {**compilers.variables, **kit_variables(job)}
    variables |= {"KEEL_TOOLCHAIN": str(compilers.prefix), "KEEL_SOURCE": str(job.root)}
    unseen = [f"{k}={v}" for k, v in sorted(os.environ.items()) if _UNSEEN.fullmatch(k)]
    if compilers.own:
        # It may be upgraded in place.
        unseen.append(str(compilers.own.stat().st_mtime_ns))
    if unseen:
        # The compiler cache overlooks some of them too.
        variables["CCACHE_NAMESPACE"] = cache.key(os.environ.get("CCACHE_NAMESPACE"), *unseen)
    link_flags = f"{compilers.link_flags} {os.environ.get('LDFLAGS', '')}"
    settings = {
        "cmake.define.KEEL_BACKEND": job.name,
        "cmake.define.CMAKE_MODULE_LINKER_FLAGS": link_flags.strip(),
    }
    if job.architecture != platform.machine():
        settings["cmake.define.CMAKE_SYSTEM_NAME"] = "Linux"
        settings["cmake.define.CMAKE_SYSTEM_PROCESSOR"] = job.architecture
        variables["_PYTHON_HOST_PLATFORM"] = f"linux-{job.architecture}"
    key = cache.key(job.source, job.receipt, variables["CXX"], resources.CMAKE, *unseen)
    return Configuration(variables, settings, key)


def forget_settings(folder: Path) -> None:
    """CMake's cache has the flags, options and found paths of the build that wrote it. Without it,
    CMake works them out afresh, and ninja compiles what they changed."""
    (folder / "CMakeCache.txt").unlink(missing_ok=True)
    # This one names the toolchain file.
    for path in folder.glob("CMakeFiles/*/CMakeSystem.cmake"):
        path.unlink()


def build_wheel(job: Job, scratch: Path) -> list[Path]:
    scratch.mkdir(exist_ok=True)
    builder = frontend.tools_of(frontend.requirements(job.source))
    commit = source.of_project(job.root)
    if job.backend is None:
        raw = frontend.call(job.source, "wheel", scratch / "raw")
        origin = finish.Origin(provenance.Record(tools=builder), commit, job.architecture)
        return [finish.wheel(raw, origin, scratch)]
    how = configure(job, job.backend.compilers(job.architecture))
    variables = {**how.variables, **recording(scratch / "record")}
    # The folder is kept, so that the next build compiles only what changed.
    folder = cache.root() / "builds" / f"{job.name}-{how.key}"
    with cache.locked(folder):
        # Every sdist gives its files the same date, so the build could not tell what has changed.
        if job.clean or (job.source / "PKG-INFO").exists():
            shutil.rmtree(folder, ignore_errors=True)
        forget_settings(folder)
        settings = {**how.settings, "build-dir": str(folder)}
        raw = frontend.call(job.source, "wheel", scratch / "raw", settings, variables)
    record = provenance.recorded(scratch / "record")
    libstdcxx = Path(variables["KEEL_LIBSTDCXX"]).parents[1]
    record.tools += [*builder, *tools.of_conda_folders([libstdcxx], None)]
    origin = finish.Origin(record, commit, job.architecture, variables["PATH"], job.host)
    return [finish.wheel(raw, origin, scratch)]


def build_sdist(job: Job, scratch: Path) -> list[Path]:
    sdist = frontend.call(job.source, "sdist", scratch)
    source.add_to_sdist(sdist, source.of_project(job.root))
    return [sdist]
