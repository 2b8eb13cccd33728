"""Wheels from the user's index: one by its name, its dependencies, and its later releases."""

import contextlib
import functools
import platform
import posixpath
import sys
import tempfile
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import unearth
from packaging import tags
from packaging.requirements import Requirement
from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.utils import InvalidWheelFilename, canonicalize_name, parse_wheel_filename
from packaging.version import Version

from .. import releases
from ..artifacts import layout, metadata, reader
from ..artifacts.model import Artifact
from ..errors import InputError, KeelError
from ..progress import say
from ..vendor import finder, package_index

_NEWEST_GLIBC = 45


class OfflineError(InputError):
    """The index can't be reached."""


class Index:
    def __init__(self, python: str | None) -> None:
        """Without `python`, wheels are for this Python or, if there is none, for any of torch's."""
        self._finder = finder.make()
        self._extras: dict[str, set[str]] = {}
        others = releases.release(releases.minors()[-1]).pythons[::-1]
        others += releases.release(releases.minors()[0]).pythons
        own = "{}.{}".format(*sys.version_info)
        self._pythons = [python] if python else list(dict.fromkeys([own, *others]))
        self._unresolved: set[Artifact] = set()
        self.read, self._paths = functools.cache(self._read), functools.cache(self._paths_in)
        self._resolved = functools.cache(self._resolve)

    def offers(self, wanted: Requirement) -> dict[Version, list[unearth.Link]]:
        """The files of each release that meets `wanted`, from the newest."""
        found: dict[Version, list[unearth.Link]] = {}
        with _reaching(wanted):
            for match in self._finder.find_matches(wanted):
                found.setdefault(Version(match.version or "0"), []).append(match.link)
        return found

    def choose(self, links: Sequence[unearth.Link]) -> unearth.Link | None:
        """The wheel that an installer on Linux would take."""
        for python in self._pythons:
            ranks = {tag: rank for rank, tag in enumerate(_tags(python))}
            suiting = [
                (ranks[tag], order)
                for order, link in enumerate(links)
                for tag in _tags_of(link)
                if tag in ranks and _runs_on(link, python)
            ]
            if suiting:
                return links[min(suiting)[1]]
        return None

    def _read(self, link: unearth.Link) -> Artifact:
        with _reaching(link.filename):
            artifact = reader.read(finder.download(self._finder, link, "wheels"))
        artifact.by_name = True
        return artifact

    def wheel(self, wanted: Requirement) -> Artifact:
        self._extras[canonicalize_name(wanted.name)] = wanted.extras
        offers = self.offers(wanted)
        if not offers:
            known = (
                [*map(str, self.offers(Requirement(wanted.name)))][:5] if wanted.specifier else []
            )
            raise InputError(
                f"the package index has no {wanted}. Its latest releases are {', '.join(known)}."
                if known
                else f"{wanted}: there is no such file, and the package index has no such package. "
                "Check the name, and the index that uv or pip is configured with."
            )
        version, links = next(iter(offers.items()))
        if link := self.choose(links):
            return self.read(link)
        release = f"{wanted.name}=={version}"
        if not any(link.is_wheel for link in links):
            raise InputError(
                f"the package index has only the source of {release}, so there is no binary to "
                f"audit. Run `keel port {release}` to build one for every torch."
            )
        python = f" and Python {self._pythons[0]}" if len(self._pythons) == 1 else ""
        raise InputError(
            f"{release} has no wheel for {platform.machine()} Linux{python}. Name another release."
        )

    @contextlib.contextmanager
    def peek(self, link: unearth.Link) -> Iterator[zipfile.ZipFile]:
        """The wheel, with as little of it fetched as the server allows."""
        with contextlib.ExitStack() as stack, _reaching(link.filename):
            try:
                wheel = stack.enter_context(package_index.opened(link.url_without_fragment))
            except package_index.FAILURES:
                path = finder.download(self._finder, link, "wheels")
                with reader.refusing(link.filename):
                    wheel = stack.enter_context(zipfile.ZipFile(path))
            with reader.refusing(link.filename):
                yield wheel

    def suppliers(self, artifact: Artifact, named: Sequence[Artifact]) -> list[Artifact] | None:
        """Its dependencies that hold a library which it needs. None if they can't be resolved."""
        found = layout.required(artifact, named)
        if artifact.format == "conda":
            return None
        if not _lacks(artifact, found):
            return found
        if (links := self.dependencies(artifact, named)) is None:
            return None
        native = {name: x for name, x in links.items() if not x.filename.endswith("-any.whl")}
        held = {n: {*map(posixpath.basename, paths)} for n, paths in self.contents(native).items()}
        while holders := [name for name in held if held[name] & _lacks(artifact, found)]:
            found.append(self.read(links[holders[0]]))
            del held[holders[0]]
        return found

    def contents(self, links: Mapping[str, unearth.Link]) -> dict[str, list[str]]:
        """The paths in each of these wheels."""
        with ThreadPoolExecutor(8) as pool:
            return dict(zip(links, pool.map(self._paths, links.values()), strict=True))

    def _paths_in(self, link: unearth.Link) -> list[str]:
        with self.peek(link) as wheel:
            return wheel.namelist()

    def dependencies(
        self, artifact: Artifact, named: Sequence[Artifact], torch: str | None = None
    ) -> dict[str, unearth.Link] | None:
        """By name, the wheels that would be installed for it, but for those `named`.

        They are for that version of torch or, without one, the newest and none of torch's own.
        None if there is no such set.
        """
        python = next((p for p in self._pythons if artifact.tags & {*_tags(p)}), self._pythons[0])
        left_out, kept = {"torch", artifact.name, *(other.name for other in named)}, []
        for line in metadata.core_fields(artifact.core_metadata).get("requires_dist", []):
            needed, extras = Requirement(line), ("", *self._extras.get(artifact.name, ()))
            marker, needed.marker = needed.marker, None
            cases = ({"python_version": python, "extra": extra} for extra in extras)
            applies = marker is None or any(map(marker.evaluate, cases))
            if applies and not needed.url and canonicalize_name(needed.name) not in left_out:
                kept.append(str(needed))
        if not kept:
            return {}
        if torch:
            kept, left_out = [*kept, f"torch=={torch}"], left_out - {"torch"}
        found = self._resolved(tuple(kept), frozenset(left_out), python)
        if not isinstance(found, str):
            return found
        if not torch and artifact not in self._unresolved:
            self._unresolved.add(artifact)
            say(f"could not resolve the dependencies of {artifact.name}: {found[:200]}")
        return None

    def _resolve(
        self, lines: Sequence[str], left_out: frozenset[str], python: str
    ) -> dict[str, unearth.Link] | str:
        """Or uv's complaint."""
        with tempfile.TemporaryDirectory() as folder:
            overrides = Path(folder, "overrides.txt")
            overrides.write_text("".join(f"{name}; os_name == ''\n" for name in left_out if name))
            options = ("--only-binary=:all:", f"--python-version={python}", "--overrides")
            try:
                packages = package_index.resolve(lines, *options, overrides, scratch=Path(folder))
            except KeelError as error:
                self.offers(Requirement(lines[0]))  # It raises if the network is the cause.
                return str(error)
        chosen = (self.choose([*map(unearth.Link, addresses)]) for addresses in packages)
        return {parse_wheel_filename(link.filename)[0]: link for link in chosen if link}


@contextlib.contextmanager
def _reaching(what: object) -> Iterator[None]:
    """Tells a failure of the network from a fault in what came."""
    try:
        with finder.reaching(what):
            yield
    except InputError as error:
        if isinstance(error.__cause__, httpx.HTTPError | httpx.InvalidURL):
            raise OfflineError(str(error)) from error
        raise


def _lacks(artifact: Artifact, beside: Sequence[Artifact]) -> set[str]:
    """The libraries that it needs, that are in none of these, and that some torch doesn't load."""
    brought = [releases.release(minor).libraries for minor in releases.minors()]
    return {
        name
        for name in layout.Layout(artifact, beside).wanted()
        if not all(name in each and each[name].loaded != "no" for each in brought)
    }


def _tags(python: str) -> list[tags.Tag]:
    """From the most fitting."""
    version, machine = releases.order(python), platform.machine()
    families = [f"manylinux_2_{glibc}" for glibc in range(_NEWEST_GLIBC, 4, -1)]
    families += ["manylinux2014", "manylinux2010", "manylinux1", "linux"]
    platforms, name = [f"{family}_{machine}" for family in families], f"cp3{version[1]}"
    return [
        *tags.cpython_tags(version, [name], platforms),
        *tags.compatible_tags(version, name, platforms),
    ]


def _tags_of(link: unearth.Link) -> frozenset[tags.Tag]:
    try:
        return parse_wheel_filename(link.filename)[3]
    except InvalidWheelFilename:
        return frozenset()


def _runs_on(link: unearth.Link, python: str) -> bool:
    try:
        return f"{python}.99" in SpecifierSet(link.requires_python or "")
    except InvalidSpecifier:
        return True
