"""Fetches a package's sdist from the user's index. pip and uv would run its setup.py for that."""

from pathlib import Path

from packaging.requirements import Requirement

from ..errors import InputError
from ..vendor import finder


def sdist(wanted: Requirement) -> Path:
    """The newest that meets `wanted`. It is kept in the cache."""
    index = finder.make()
    with finder.reaching(wanted):
        matches = [*index.find_matches(wanted)]
        found = next((match for match in matches if not match.link.is_wheel), None)
        if found is None:
            raise InputError(
                f"the package index has only wheels of {wanted}, and a port needs its source. "
                "Name a checkout of its repository."
                if matches
                else f"{wanted} is no file or folder, and the package index has no such package. "
                "Check the name, the network, and the index that uv or pip is configured with."
            )
        return finder.download(index, found.link, "sdists")
