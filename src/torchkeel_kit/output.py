"""Routes a command's stdout and stderr, and the stderr of all its children, through `masking`."""

import codecs
import contextlib
import io
import os
import select
import sys
import threading
from collections.abc import Iterator
from typing import Any, TextIO

from .masking import mask

_LONGEST_LINE = 1 << 20


def _as_in_a_path(error: UnicodeError) -> tuple[bytes, int]:
    """Scripts open the paths that keel prints, so these keep their bytes under any encoding."""
    assert isinstance(error, UnicodeEncodeError)
    return os.fsencode(error.object[error.start : error.end]), error.end


codecs.register_error("keel-path", _as_in_a_path)


class _Relay:
    """Stands in for descriptor 2, which children inherit, and passes on whole lines."""

    def __init__(self) -> None:
        self._target = os.dup(2)
        self._source, inlet = os.pipe()
        os.set_blocking(self._source, False)
        os.dup2(inlet, 2)
        os.close(inlet)
        self._stopped, self._stop = os.pipe()
        self._held, self._lock = b"", threading.Lock()
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def _run(self) -> None:
        while self._stopped not in select.select([self._source, self._stopped], [], [])[0]:
            self.catch_up()

    def catch_up(self) -> None:
        with self._lock, contextlib.suppress(BlockingIOError):
            self._held += os.read(self._source, _LONGEST_LINE)
            end = max(self._held.rfind(b"\n"), self._held.rfind(b"\r")) + 1
            if len(self._held) - end > _LONGEST_LINE:
                end = self._held.rfind(b" ", end) + 1 or len(self._held)
            self._pass_on(self._held[:end])
            self._held = self._held[end:]

    def _pass_on(self, data: bytes) -> None:
        # Once the terminal has gone, the pipe must still be emptied, or its writers would hang.
        with contextlib.suppress(OSError), os.fdopen(self._target, "wb", closefd=False) as target:
            target.write(os.fsencode(mask(os.fsdecode(data))))

    def close(self) -> None:
        """Doesn't wait for the pipe's end: a compiler cache's server may hold it open for ever."""
        os.write(self._stop, b".")
        self._thread.join()
        os.dup2(self._target, 2)
        self.catch_up()
        self._pass_on(self._held)
        for descriptor in (self._source, self._target, self._stopped, self._stop):
            os.close(descriptor)


class _Masked:
    def __init__(self, stream: TextIO, relay: _Relay) -> None:
        self._stream, self._relay = stream, relay

    def write(self, text: str) -> int:
        self._relay.catch_up()  # so that results don't overtake progress
        self._stream.write(mask(text))
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


@contextlib.contextmanager
def masked() -> Iterator[None]:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="keel-path")
    with contextlib.closing(_Relay()) as relay:
        out: Any = _Masked(sys.stdout, relay)
        err: Any = _Masked(sys.stderr, relay)
        with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
            yield
