"""Progress goes to stderr, so that stdout holds only results."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

from .masking import mask


def say(message: str) -> None:
    print(f"keel: {mask(message)}", file=sys.stderr, flush=True)


@contextmanager
def step(what: str) -> Iterator[None]:
    """Announces a slow piece of work, and how long it took if it succeeds."""
    say(f"{what} ...")
    started = time.monotonic()
    yield
    say(f"{what}: done in {time.monotonic() - started:.0f} s")
