"""Fetches a package's sdist from the user's index. pip and uv would run its setup.py for that."""

import logging
import re
import ssl
from pathlib import Path
from typing import cast

import httpx
import unearth
from packaging.requirements import Requirement
from unearth.fetchers import Fetcher, PyPIClient

from .. import cache, index_config
from ..errors import InputError
from ..progress import step
from ..vendor import package_index


def _finder() -> unearth.PackageFinder:
    given = package_index.settings()

    def listed(*names: str) -> list[str]:
        words = " ".join(given.get(f"UV_{name}", "") for name in names).replace(",", " ").split()
        return [re.sub(r"^[\w.-]+=", "", word) for word in words]

    main = given.get("UV_DEFAULT_INDEX") or index_config.index_url()
    how = package_index.how_to_reach(main or "")
    trust = ssl.create_default_context(
        cafile=how["verify"] if isinstance(how["verify"], str) else None
    )
    if how["cert"]:
        trust.load_cert_chain(how["cert"])
    session = PyPIClient(
        trusted_hosts=listed("INSECURE_HOST"),
        verify=trust,
        proxy=how["proxies"].get("https"),
        timeout=how["timeout"][1],
    )
    finder = unearth.PackageFinder(
        cast(Fetcher, session), index_urls=filter(None, [main]), ignore_compatibility=True
    )
    for address in listed("INDEX", "EXTRA_INDEX_URL"):
        finder.add_index_url(address)
    for address in listed("FIND_LINKS"):
        finder.add_find_links(address)
    return finder


def sdist(wanted: Requirement) -> Path:
    """The newest that meets `wanted`. It is kept in the cache."""
    logging.getLogger("unearth").setLevel(logging.CRITICAL)
    finder = _finder()
    try:
        matches = [*finder.find_matches(wanted)]
        found = next((match for match in matches if not match.link.is_wheel), None)
        if found is None:
            raise InputError(
                f"the package index has only wheels of {wanted}, and a port needs its source. "
                "Name a checkout of its repository."
                if matches
                else f"{wanted} is no file or folder, and the package index has no such package. "
                "Check the name, the network, and the index that uv or pip is configured with."
            )
        link = found.link

        def fill(folder: Path) -> None:
            with (
                step(f"fetching {link.filename}"),
                finder.session.get_stream(link.normalized) as got,
            ):
                got.raise_for_status()
                with (folder / link.filename).open("wb") as stream:
                    stream.writelines(got.iter_bytes())

        if link.is_file:
            return link.file_path
        return cache.ensure(cache.root() / "sdists" / cache.key(link.url), fill) / link.filename
    except httpx.HTTPError as error:
        raise InputError(
            f"could not fetch {wanted}: {error}. Check the network, and the package index that uv "
            "or pip is configured with."
        ) from error
