"""Builds one backend's wheel with the pinned toolchain, and its sdist."""

import os
import shutil
import sys
from pathlib import Path

from .. import cache, resources
from . import backend, repair, toolchain
from .job import Job


def kit_variables(receipt: str) -> dict[str, str]:
    """What every build is told: where the kit that is running is, and the receipt."""
    return {
        # By its date, the default, a compiler that CI has installed anew never matches the store.
        "CCACHE_COMPILERCHECK": os.environ.get("CCACHE_COMPILERCHECK") or "content",
        "KEEL_RECEIPT": receipt,
        "KEEL_PYTHON": sys.executable,
        "Keel_ROOT": str(resources.CMAKE),
    }


def build_wheel(job: Job) -> list[Path]:
    name, project = job.backend.name, job.backend.project
    if name == "python":
        return [backend.call(project, "wheel", job.scratch)]
    variables = {**toolchain.environment(name), **kit_variables(job.receipt)}
    # The folder is kept, so that the next build compiles only what changed.
    key = cache.key(project, job.receipt, variables["CXX"], resources.CMAKE)
    folder = cache.root() / "builds" / f"{name}-{key}"
    settings = {
        "build-dir": str(folder),
        "cmake.define.KEEL_BACKEND": name,
        "cmake.define.CMAKE_MODULE_LINKER_FLAGS": toolchain.link_flags(name),
    }
    with cache.locked(folder):
        # Every sdist gives its files the same date, so the build could not tell what has changed.
        if (project / "PKG-INFO").exists():
            shutil.rmtree(folder, ignore_errors=True)
        raw = backend.call(project, "wheel", job.scratch / "raw", settings, variables)
    return [repair.repair(raw, job.scratch / "repaired", variables["PATH"])]


def build_sdist(job: Job) -> list[Path]:
    return [backend.call(job.backend.project, "sdist", job.scratch)]
