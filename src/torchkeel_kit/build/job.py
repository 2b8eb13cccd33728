"""What one build is of. Each format has a function from a Job to the files that it built."""

from dataclasses import dataclass
from pathlib import Path

from ..settings import Backend, Settings


@dataclass(frozen=True)
class Job:
    project: Settings
    backend: Backend
    # A receipt's name or absolute path. Empty for a project without receipts.
    receipt: str
    # An empty folder, which is deleted afterwards.
    scratch: Path
