"""Files by their bytes. One that is written here is whole or absent, however the process ends."""

import hashlib
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from .errors import InputError


@contextmanager
def replacing(target: Path) -> Iterator[IO[bytes]]:
    """A stream whose bytes take the place of `target` once the block has ended without an error."""
    draft = target.with_name(f".keel-{os.getpid()}")
    try:
        try:
            # A file without a name leaves nothing behind, even after SIGKILL.
            descriptor, named = os.open(target.parent, os.O_TMPFILE | os.O_WRONLY, 0o666), False
        except OSError:
            descriptor, named = os.open(draft, os.O_CREAT | os.O_TRUNC | os.O_WRONLY, 0o666), True
        with os.fdopen(descriptor, "wb") as stream:
            yield stream
            stream.flush()
            os.fsync(descriptor)
            if not named:
                draft.unlink(missing_ok=True)
                # Only with a directory's descriptor does os.link follow the link in /proc.
                os.link(f"/proc/self/fd/{descriptor}", draft, src_dir_fd=descriptor)
        draft.replace(target)
    except OSError as error:
        raise InputError(
            f"could not write {target}: {error.strerror}. Check that folder and its free space."
        ) from error
    finally:
        draft.unlink(missing_ok=True)


def copy(source: Path, target: Path) -> Path:
    with source.open("rb") as reading, replacing(target) as writing:
        shutil.copyfileobj(reading, writing)
    return target


def write(target: Path, data: bytes) -> None:
    with replacing(target) as stream:
        stream.write(data)


def digest(path: Path, hasher: "hashlib._Hash") -> str:
    with path.open("rb") as stream:
        while chunk := stream.read(1 << 16):
            hasher.update(chunk)
    return hasher.hexdigest()


def sha256(path: Path) -> str:
    return digest(path, hashlib.sha256())
