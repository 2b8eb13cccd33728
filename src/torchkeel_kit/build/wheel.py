"""Builds one backend's wheel with the pinned toolchain, and its sdist."""

import os
import re
import shutil
import sys
from pathlib import Path

from .. import cache, resources
from . import frontend, repair
from .job import Job

# Compilers and linkers read these themselves, so neither CMake nor ninja sees them change.
_UNSEEN = re.compile(
    r"CPATH|C(PLUS)?_INCLUDE_PATH|LIBRARY_PATH|LD_RUN_PATH|COMPILER_PATH|GCC_EXEC_PREFIX"
    r"|SOURCE_DATE_EPOCH|CCC_OVERRIDE_OPTIONS|ICP?XCFG|NVCC_\w+|(PTXAS|CUDAFE|NVVM)_FLAGS|HIP_PATH"
)


def kit_variables(receipt: str) -> dict[str, str]:
    """What every build is told: where the kit that is running is, and the receipt."""
    return {
        # By its date, the default, a compiler that CI has installed anew never matches the store.
        "CCACHE_COMPILERCHECK": os.environ.get("CCACHE_COMPILERCHECK") or "content",
        "KEEL_RECEIPT": receipt,
        "KEEL_PYTHON": sys.executable,
        "Keel_ROOT": str(resources.CMAKE),
    }


def build_wheel(job: Job, scratch: Path) -> list[Path]:
    if job.backend is None:
        return [frontend.call(job.source, "wheel", scratch)]
    compilers = job.backend.compilers(job.architecture)
    variables = {**compilers.variables, **kit_variables(job.receipt)}
    unseen = [f"{k}={v}" for k, v in sorted(os.environ.items()) if _UNSEEN.fullmatch(k)]
    if compilers.own:
        # It may be upgraded in place.
        unseen.append(str(compilers.own.stat().st_mtime_ns))
    if unseen:
        # The compiler cache overlooks some of them too.
        variables["CCACHE_NAMESPACE"] = cache.key(os.environ.get("CCACHE_NAMESPACE"), *unseen)
    # The folder is kept, so that the next build compiles only what changed.
    key = cache.key(job.source, job.receipt, variables["CXX"], resources.CMAKE, *unseen)
    folder = cache.root() / "builds" / f"{job.name}-{key}"
    link_flags = f"{compilers.link_flags} {os.environ.get('LDFLAGS', '')}"
    settings = {
        "build-dir": str(folder),
        "cmake.define.KEEL_BACKEND": job.name,
        "cmake.define.CMAKE_MODULE_LINKER_FLAGS": link_flags.strip(),
    }
    with cache.locked(folder):
        # Every sdist gives its files the same date, so the build could not tell what has changed.
        if (job.source / "PKG-INFO").exists():
            shutil.rmtree(folder, ignore_errors=True)
        # It has the flags, options and found paths of the build that wrote it. Without it, CMake
        # works them out afresh, and ninja compiles what they changed.
        (folder / "CMakeCache.txt").unlink(missing_ok=True)
        raw = frontend.call(job.source, "wheel", scratch / "raw", settings, variables)
    return [repair.repair(raw, scratch / "repaired", job.architecture, variables["PATH"])]


def build_sdist(job: Job, scratch: Path) -> list[Path]:
    return [frontend.call(job.source, "sdist", scratch)]
