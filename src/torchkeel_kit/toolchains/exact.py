"""The exact tools of an earlier build, for `keel build --like`."""

import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

# A kind, a name, a version and any build.
SPEC = re.compile(r"[\w-]+:\w[\w.-]* ?==[\w.+!-]+( [\w.+-]+)?")
_SPECS: ContextVar[Sequence[str]] = ContextVar("specs", default=())


@contextmanager
def using(specs: Sequence[str]) -> Iterator[None]:
    """Each is `KIND:SPEC`. Its kind is a toolchain's name, `host`, or `pip`."""
    token = _SPECS.set(specs)
    try:
        yield
    finally:
        _SPECS.reset(token)


def narrowed(kind: str, specs: Iterable[str]) -> list[str]:
    """`specs`, with those that are in force for `kind` in the place of their packages' own."""
    exact = [s.removeprefix(f"{kind}:") for s in _SPECS.get() if s.startswith(f"{kind}:")]
    names = {*map(name_of, exact)}
    return sorted({*exact, *(spec for spec in specs if name_of(spec) not in names)})


def name_of(spec: str) -> str:
    return re.split(r"[^\w.-]", spec.strip(), maxsplit=1)[0].lower()
