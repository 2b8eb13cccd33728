"""Runs one job, and gives each of its artifacts a cell."""

import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ..artifacts import layout
from ..artifacts.model import Artifact
from ..progress import say
from . import emulation, loading, plan, process, setup
from .plan import Job
from .results import Cell, Status, Step, step_of
from .setup import Environment

# Loading and importing take seconds, so a hang there need not use up a whole test run's limit.
_LOAD_SECONDS = 120


@dataclass(frozen=True)
class Test:
    """A shell command, and the packages from the index that it needs."""

    command: str = ""
    requirements: tuple[str, ...] = ()


def run(job: Job, test: Test, sources: setup.Sources, seconds: int) -> list[Cell]:
    minor = job.torch.minor if job.torch else None
    cells = [Cell(artifact, job.source, minor, Status.SETUP_ERROR) for artifact in job.artifacts]
    for cell in cells:
        cell.emulated = job.emulated
    try:
        with (
            setup.environment(job, test.requirements, sources) as environment,
            tempfile.TemporaryDirectory(prefix="keel-", ignore_cleanup_errors=True) as folder,
        ):
            _Run(job, environment, Path(folder), seconds).fill(cells, test)
    except process.SetupError as error:
        for cell in cells:
            cell.reason = str(error)
    except OSError as error:
        for cell in cells:
            cell.status, cell.reason = Status.SETUP_ERROR, f"{error}. Check the free disk space."
    return cells


@dataclass(frozen=True)
class _Run:
    job: Job
    environment: Environment
    # Outside any checkout, so that only what was installed can be imported.
    folder: Path
    seconds: int

    def fill(self, cells: Sequence[Cell], test: Test) -> None:
        devices = {"cpu": None}
        for cell in cells:
            cell.torch, cell.python = self.environment.torch, self.environment.python
            devices.update(dict.fromkeys(self._load(cell)))
        sound = [cell for cell in cells if not _fault(cell)]
        for device in devices if test.command and sound else ():
            say(f"running the tests on {device}")
            # torch calls an AMD GPU "cuda" as well.
            variable = {"KEEL_DEVICE": device.replace("rocm", "cuda")}
            step = self._step("test", device, ["sh", "-c", test.command], self.seconds, variable)
            # A GPU's result belongs to the artifacts with code for it, if there are any.
            served = [cell for cell in sound if device in _gpus(cell.artifact)]
            for cell in served or sound:
                cell.steps.append(step)
        for cell in cells:
            cell.absent_devices = sorted(_gpus(cell.artifact) - set(devices))
            cell.status, cell.reason = _conclude(cell, set(devices))

    def _load(self, cell: Cell) -> list[str]:
        """Returns the GPUs that torch can use."""
        artifact, torch = cell.artifact, self.job.torch
        seconds = min(
            self.seconds, _LOAD_SECONDS * (emulation.SLOWDOWN if self.job.emulated else 1)
        )
        programs = self.environment.prefix / "bin"
        gpus: list[str] = []
        if torch:
            cell.in_declared_range = plan.admits(artifact, self.job.artifacts, torch)
            beside = layout.required(artifact, self.job.artifacts)
            cell.steps, gpus = loading.load(
                artifact, beside, self.environment, self.folder, seconds
            )
        for module in loading.modules(artifact):
            first = "torch, " if torch and module in loading.bare_extensions(artifact) else ""
            script = f"import {first}importlib; importlib.import_module({module!r})"
            command = [programs / "python", "-X", "faulthandler", "-c", script]
            cell.steps.append(self._step("import", module, command, seconds))
        for name in () if torch else artifact.scripts:
            command = ["sh", "-c", '"$0" --help', programs / Path(name).name]
            cell.steps.append(self._step("script", name, command, seconds))
        return gpus

    def _step(
        self,
        kind: str,
        subject: str,
        command: Sequence[object],
        seconds: int,
        more: dict[str, str] | None = None,
    ) -> Step:
        variables = {**self.environment.variables, **(more or {})}
        words = list(map(str, command))
        finished = process.run(words, seconds=seconds, variables=variables, folder=self.folder)
        return step_of(kind, subject, finished)


def _gpus(artifact: Artifact) -> set[str]:
    return {library.device for library in artifact.libraries} - {"cpu"}


def _fault(cell: Cell) -> Step | None:
    return next((step for step in cell.steps if step.counts and step.status.is_fault), None)


def _conclude(cell: Cell, present: set[str]) -> tuple[Status, str | None]:
    absent = [s for s in cell.steps if s.counts and s.status is Status.HOST_LIBRARY_ABSENT]
    if step := _fault(cell) or next(iter(absent), None):
        return step.status, f"{step.kind} {step.subject}: {step.reason}"
    tested = [step.subject for step in cell.steps if step.kind == "test"]
    if cell.absent_devices and not _gpus(cell.artifact) & present:
        anyway = f"; the tests ran on {', '.join(tested)} alone" if tested else ""
        return Status.DEVICE_ABSENT, f"no {' or '.join(cell.absent_devices)} device here{anyway}"
    return Status.PASSED if tested else Status.LOADS, None
