"""Sets up a job: its torch from the cache, and on top of that the very files that were named."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from .. import cache, conda, index_config
from ..progress import step
from . import conda_forge, environments, isolation, plan, pypi
from .plan import Job
from .process import SetupError, set_up

_DESCRIBE = """
import importlib.metadata, json, platform, sysconfig
versions = {d.name.lower(): d.version for d in importlib.metadata.distributions()}
print(json.dumps([platform.python_version(), sysconfig.get_path("platlib"), versions.get("torch")]))
"""


@dataclass(frozen=True)
class Sources:
    """Where torch comes from, and how much of it is kept."""

    index: str | None
    torch_build: str
    budget: float


@dataclass(frozen=True)
class Environment:
    prefix: Path
    site_packages: Path
    python: str
    torch: str | None
    variables: dict[str, str]


def _describe(prefix: Path) -> tuple[str, str, str | None]:
    output = set_up("start Python", [prefix / "bin" / "python", "-I", "-c", _DESCRIBE])
    python, site_packages, torch = json.loads(output.splitlines()[-1])
    return python, site_packages, torch


@contextmanager
def environment(job: Job, requirements: Sequence[str], sources: Sources) -> Iterator[Environment]:
    """Raises SetupError."""
    version = job.torch.version if job.torch else ""
    options = ["--index", sources.index] if sources.index else []
    label = f"torch {version} from {job.source}" if version else "an environment"

    def build(prefix: Path) -> None:
        with step(f"setting up {label} with Python {job.python}"):
            if job.source == plan.PYPI:
                pypi.create(prefix, job.python, job.emulated)
                if version:
                    pypi.install(prefix, [f"torch=={version}"], *options)
            else:
                torch = [f"pytorch =={version} {sources.torch_build}"] if version else []
                conda_forge.install(prefix, [f"python {job.python}.*", *torch])
            if version:
                # Also compiles torch's bytecode, once for all the cells to come.
                command = [str(prefix / "bin" / "python"), "-I", "-c", "import torch"]
                set_up("import torch", command, isolation.variables(prefix))

    if job.source == plan.PYPI:
        key = cache.key(
            pypi.interpreter(job.python, job.emulated), index_config.index_url(), sources.index
        )
    else:
        key = cache.key(conda.channel(), sources.torch_build)
    name = f"{job.source}-{version.removesuffix('.*') or 'none'}-py{job.python}-{key}"
    with environments.borrowed(name, build, sources.budget) as prefix:
        before = _describe(prefix)[2]
        _install(job, prefix, before, requirements, options)
        python, site_packages, torch = _describe(prefix)
        if before not in (None, torch):
            raise SetupError(f"installing it replaced torch {before} with {torch}")
        yield Environment(prefix, Path(site_packages), python, torch, isolation.variables(prefix))


def _install(
    job: Job, prefix: Path, torch: str | None, requirements: Sequence[str], options: Sequence[str]
) -> None:
    wheels = [artifact.path.absolute() for artifact in job.artifacts if artifact.format == "wheel"]
    packages = [artifact for artifact in job.artifacts if artifact.format == "conda"]
    if packages:
        own = {package.name for package in packages}
        specs = [
            dependency.text
            for package in packages
            for dependency in package.dependencies
            if dependency.name not in own and dependency not in package.torch_requirements
        ]
        conda_forge.install(prefix, specs, [package.path for package in packages])
    if not (wheels or requirements):
        return
    pins = []
    if torch and job.torch:
        pins = [f"torch=={torch}"]
        # An override would also hide the wishes of other packages, so it is for this case alone.
        if not all(plan.admits(artifact, job.artifacts, job.torch) for artifact in job.artifacts):
            override = prefix.with_name("override.txt")
            override.write_text(pins[0])
            # uv splits this option's value at spaces, but takes a URL.
            options = [*options, "--overrides", override.as_uri()]
    pypi.install(prefix, [*wheels, *requirements, *pins], *options)
