"""Whether installers can use the package at all."""

from collections.abc import Iterator

from ..findings import Finding, finding, some
from ..subject import Subject


def _installable(subject: Subject) -> Iterator[Finding]:
    if defects := subject.artifact.defects:
        yield finding(
            "not-installable",
            f"It can't be installed as it is: {some(defects, separator='; ')}. Build it again, "
            "and leave the file and its name as the build made them.",
        )


def _metadata(subject: Subject) -> Iterator[Finding]:
    for field in subject.artifact.ignored_fields:
        yield finding("invalid-metadata", f"Its {field}. Installers may ignore it: correct it.")


RULES = (_installable, _metadata)
