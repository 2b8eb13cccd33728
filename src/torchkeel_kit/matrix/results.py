"""What a cell of the matrix came to."""

import signal
from dataclasses import dataclass, field
from enum import Enum

from ..artifacts.model import Artifact
from . import isolation
from .process import Finished

_FATAL = (
    signal.SIGSEGV,
    signal.SIGABRT,
    signal.SIGILL,
    signal.SIGBUS,
    signal.SIGFPE,
    signal.SIGKILL,
)


class Status(Enum):
    PASSED = "passed"
    # Everything loads and imports, and no test command applies.
    LOADS = "loads"
    DEVICE_ABSENT = "device-absent"
    HOST_LIBRARY_ABSENT = "host-library-absent"
    SKIPPED = "skipped"
    SETUP_ERROR = "setup-error"
    FAILED = "failed"
    CRASHED = "crashed"
    TIMEOUT = "timeout"

    @property
    def is_fault(self) -> bool:
        """Whether the artifact is to blame."""
        return self in (Status.FAILED, Status.CRASHED, Status.TIMEOUT)


@dataclass(frozen=True)
class Step:
    # "load", "import", "script" or "test".
    kind: str
    # The library, module, script or device.
    subject: str
    status: Status
    reason: str | None = None
    output: str = ""
    seconds: float = 0.0
    # False for an alternative library that need not load, since another does.
    counts: bool = True


def step_of(kind: str, subject: str, finished: Finished) -> Step:
    output, code = isolation.explain(finished.output), finished.status
    status, reason = Status.PASSED, None
    if code is None:
        status, reason = Status.TIMEOUT, f"no result after {finished.seconds:.0f} s"
    elif code < 0 or code - 128 in _FATAL:  # A shell adds 128 to its child's signal.
        number = -code if code < 0 else code - 128
        status, reason = Status.CRASHED, f"killed by signal {number} ({signal.strsignal(number)})"
    elif code:
        status, reason = Status.FAILED, output.strip().rpartition("\n")[2][:1000]
        reason = reason or f"exit status {code}"
    return Step(kind, subject, status, reason, output, finished.seconds)


@dataclass
class Cell:
    artifact: Artifact
    source: str
    # None for an artifact that has nothing to do with torch.
    minor: str | None
    status: Status
    reason: str | None = None
    torch: str | None = None
    python: str | None = None
    in_declared_range: bool = True
    steps: list[Step] = field(default_factory=list)
    absent_devices: list[str] = field(default_factory=list)
    # The architecture that qemu stood in for.
    emulated: str | None = None
