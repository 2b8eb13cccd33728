"""An artifact, with what the audit has worked out about it. Rules read this."""

import functools
from collections.abc import Sequence

from .. import releases
from ..artifacts import declared, layout, sonames
from ..artifacts.model import Artifact, Binary
from . import abi, loader, spans
from .loader import Outcome, Verdict


class Subject:
    def __init__(self, artifact: Artifact, named: Sequence[Artifact] = ()) -> None:
        """Those of the artifacts `named` that it depends on lend it libraries and a torch range."""
        self.artifact = artifact
        beside = layout.required(artifact, named)
        self.layout = layout.Layout(artifact, beside)
        self.units = self.layout.units()
        self._declarations = [a.torch_requirements for a in (artifact, *beside)]
        self.declared = [dependency for lines in self._declarations for dependency in lines]
        tops = [library for unit in self.units for library in unit]
        self._alternatives = {library for unit in self.units if unit[1:] for library in unit}
        users: dict[Binary, set[Binary]] = {library: set() for library in artifact.libraries}
        for top in tops:
            for member in self.layout.scope(top):
                users.setdefault(member, set()).add(top)
        self.uses = {library: abi.use_of(library, self.layout, users) for library in users}
        self.releases = [releases.release(minor) for minor in releases.minors()]
        self.library_verdicts = {
            library: {
                release.minor: loader.predict(library, self.layout, self.uses, release)
                for release in self.releases
            }
            for library in tops
        }
        self.verdicts = {
            minor: loader.worst(self._of_unit(unit, minor) for unit in self.units)
            for minor in releases.minors()
        }

    def _of_unit(self, unit: list[Binary], minor: str) -> Verdict:
        library = min(unit, key=lambda one: self.library_verdicts[one][minor].outcome.value)
        verdict = self.library_verdicts[library][minor]
        others = f", and its {len(unit) - 1} alternatives do no better" if unit[1:] else ""
        reason = verdict.reason and f"{verdict.reason} ({library.path}{others})"
        return Verdict(verdict.outcome, reason)

    @property
    def own_uses(self) -> dict[Binary, abi.Use]:
        """Of its libraries, but for a bundled copy of torch's."""
        libraries = self.artifact.libraries
        return {lib: self.uses[lib] for lib in libraries if not sonames.TORCH.match(lib.name)}

    @property
    def stable(self) -> bool | None:
        found = {use.stable for use in self.own_uses.values()} - {None}
        return all(found) if found else None

    def is_alternative(self, library: Binary) -> bool:
        return library in self._alternatives

    def admits(self, version: str) -> bool:
        return all(declared.admit(lines, version) for lines in self._declarations)

    @property
    def declared_minors(self) -> list[str]:
        """The known releases of which the declared range admits some patch."""
        return [
            minor
            for minor in releases.minors()
            if any(self.admits(f"{minor}.{patch}") for patch in range(10))
        ]

    def minors(self, *outcomes: Outcome) -> list[str]:
        return [minor for minor, verdict in self.verdicts.items() if verdict.outcome in outcomes]

    @property
    def possible(self) -> list[str]:
        """The releases on which nothing is known to stop it."""
        unhindered = self.minors(Outcome.LOADS, Outcome.UNKNOWN, Outcome.OTHER_BUILD)
        return [minor for minor in unhindered if minor in self.resolves_on]

    @functools.cached_property
    def resolves_on(self) -> list[str]:
        """The releases whose exports satisfy it, whatever else it needs."""

        def resolves(top: Binary, minor: str) -> bool:
            return all(minor in self.uses[member].resolves_on for member in self.layout.scope(top))

        return [
            minor
            for minor in releases.minors()
            if all(any(resolves(library, minor) for library in unit) for unit in self.units)
        ]

    @property
    def min_torch(self) -> str | None:
        return None if self.stable is None else next(iter(self.possible or self.resolves_on), None)

    @property
    def range_to_declare(self) -> str | None:
        """None where it needs none, loads nowhere, or only its builder knows the release."""
        minors = self.possible
        if self.stable is False and len(minors) > 1:
            minors = [minor for minor in minors if minor in self.declared_minors]
        if not minors or (self.stable is False and len(minors) > 1):
            return None
        if self.stable is None and minors == releases.minors():
            return None
        name = "pytorch " if self.artifact.format == "conda" else "torch"
        return name + spans.specifier(minors, open_ended=self.stable is not False)
