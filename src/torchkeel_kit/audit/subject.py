"""An artifact, with what the audit has worked out about it. Rules read this."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from .. import releases
from ..artifacts import declared, layout, sonames
from ..artifacts.model import CONDA_TORCH, Artifact, Binary
from ..releases.symbols import registers
from . import abi, spans, targets
from .code import Code
from .importing.events import Load, Refusal
from .loader import Loader
from .needs import Needs, Part
from .targets import Target
from .verdicts import LOADS, Outcome, Verdict, fails, unknown, worst


@dataclass(frozen=True)
class Setting:
    """What is known of where the artifact is used."""

    # The known releases, each as it would be there. By default, as on any host with any Python.
    releases: Sequence[Target] = ()
    installed: Target | None = None
    # Those of its dependencies that supply libraries, at any depth. None if nobody has looked.
    suppliers: Sequence[Artifact] | None = None
    # The verdict on what a subject imports from other packages. None if those are not read.
    imports: "Callable[[Subject, Target], Verdict] | None" = None
    # The minor releases that the user asks about.
    asked: Sequence[str] = ()
    # For a build's own check: each library must load, whatever the Python code would forgive.
    every_library: bool = False


class Subject:
    def __init__(
        self, artifact: Artifact, named: Sequence[Artifact] = (), setting: Setting | None = None
    ) -> None:
        """Those of the artifacts `named` that it depends on lend it libraries and a torch range."""
        self.artifact, self.setting = artifact, (setting := setting or Setting())
        required = layout.required(artifact, named)
        beside = list(dict.fromkeys([*required, *(setting.suppliers or ())]))
        self.layout = layout.Layout(artifact, beside)
        self.units = self.layout.units()
        self._unit_of = {library: unit for unit in self.units for library in unit}
        self._declarations = [a.torch_requirements for a in (artifact, *required)]
        self.declared = [dependency for lines in self._declarations for dependency in lines]
        users: dict[Binary, set[Binary]] = {library: set() for library in artifact.libraries}
        for top in self._unit_of:
            for member in self.layout.scope(top):
                users.setdefault(member, set()).add(top)
        for library in artifact.libraries:
            for member in self.layout.scope(library):
                users.setdefault(member, set())
        self.uses = {library: abi.use_of(library, self.layout, users) for library in users}
        known = setting.releases or targets.known_for(artifact)
        self.targets = {target.minor: target for target in known}
        self.versions = frozenset(t.version for t in (*known, setting.installed) if t)
        self.code = Code(
            self.layout, () if setting.every_library else (artifact, *beside), self.versions
        )
        read = {"torch", *CONDA_TORCH, *(other.name for other in beside)}
        listed = artifact.dependencies if setting.suppliers is None else ()
        self.unread = [dependency.name for dependency in listed if dependency.name not in read]
        self._loader = Loader(self.layout, self.uses, self.code, self.unread)
        self.of_library = functools.cache(self._of_library)
        self.links_torch = functools.cache(self._links_torch)
        self.verdict = functools.cache(self._verdict)

    @functools.cached_property
    def verdicts(self) -> dict[str, Verdict]:
        return {minor: self.verdict(target) for minor, target in self.targets.items()}

    def _links_torch(self, library: Binary) -> bool:
        return any(self.uses[member].links_torch for member in self.layout.scope(library))

    def _of_library(self, library: Binary, target: Target) -> Verdict:
        verdict = self._loader.predict(library, target)
        if verdict.loads and any(
            self._may_abort(one, target) for one in self.layout.scope(library)
        ):
            return unknown(
                "registers operators through torch's C++ ABI, and may have been built for an "
                "earlier torch, in which case loading can abort"
            )
        return verdict

    def _may_abort(self, library: Binary, target: Target) -> bool:
        """Whether its constructors may hand torch objects of another layout than torch's own.

        That was seen only of builds whose symbols also resolve on the oldest known release.
        """
        use = self.uses[library]
        if releases.minors()[0] not in use.resolves_on or not any(map(registers, use.unstable)):
            return False
        label = layout.torch_label(library)
        return target.minor != label if label else self.declared_minors != [target.minor]

    def _needs(self, target: Target, of_library: Callable[[Binary], Verdict]) -> Needs:
        def is_stable(library: Binary) -> bool:
            return self.uses[library].stable is not False

        return Needs(self.code, self._unit_of, self.links_torch, is_stable, target, of_library)

    def _parts(self, target: Target, of_library: Callable[[Binary], Verdict]) -> list[Part]:
        return list(self._needs(target, of_library).parts())

    def _of_libraries(self, target: Target) -> list[Verdict]:
        parts = self._parts(target, lambda library: self.of_library(library, target))
        return [verdict for _, verdict in parts]

    def _verdict(self, target: Target) -> Verdict:
        imports = self.setting.imports
        refusals = (self.code.of_import if imports else self.code.trace).refusals
        own = worst([*self._of_libraries(target), *(self.of_refusal(r, target) for r in refusals)])
        return worst([own, imports(self, target)]) if imports and own.loads is not False else own

    def of_refusal(self, refusal: Refusal, target: Target) -> Verdict:
        if target.version in refusal.when.sure:
            return fails(refusal.reason)
        if target.version in refusal.when.may and not self._vouches(target, refusal):
            return unknown(f"{refusal.reason} on some releases, perhaps on this one")
        return LOADS

    def of_bare_load(self, load: Load, target: Target) -> Verdict:
        return self._needs(target, lambda one: self.of_library(one, target)).of_bare_load(load)

    def _vouches(self, target: Target, check: Refusal) -> bool:
        """Whether its declared range speaks for a check of the version that can't be worked out."""
        if check.when.by_cuda:  # It is taken to be built with the first release that it suits.
            suited = (t for t in self.targets.values() if worst(self._of_libraries(t)).loads)
            return target.cuda in (None, next(suited, target).cuda)
        is_tied = self.stable is False and not self.has_builds_by_release
        is_unread = not check.when.sure and len(check.when.may) >= len(self.targets)
        if is_tied and is_unread and self.declared_minors != [target.minor]:
            return False
        return self.admits(target.version)

    @functools.cached_property
    def needed(self) -> set[Binary]:
        """The libraries that some verdict rests on. The package can do without the others."""
        return {
            member
            for target in self.targets.values()
            for libraries, _ in self._parts(target, lambda _: LOADS)
            for library in libraries
            for member in self.layout.scope(library)
        }

    def always_loads(self, library: Binary) -> bool:
        """Whether the package neither does without it nor has another build of it."""
        return library in self.needed and not self.is_alternative(library)

    def is_top(self, library: Binary) -> bool:
        """Whether no sibling brings it in."""
        return library in self._unit_of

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
        return len(self._unit_of.get(library, ())) > 1

    def admits(self, version: str) -> bool:
        return all(declared.admit(lines, version) for lines in self._declarations)

    @functools.cached_property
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

        def resolves(minor: str) -> bool:
            def of_library(top: Binary) -> Verdict:
                uses = (self.uses[member] for member in self.layout.scope(top))
                return LOADS if all(minor in use.resolves_on for use in uses) else fails("")

            parts = self._parts(self.targets[minor], of_library)
            return all(verdict.loads is not False for _, verdict in parts)

        return list(filter(resolves, self.targets))

    @property
    def has_builds_by_release(self) -> bool:
        """Whether each of its unstable libraries is one of a set, with a build for each release."""
        unstable = [library for library, use in self.own_uses.items() if use.unstable]
        labels = {layout.torch_label(library) for library in unstable}
        return len(labels) > 1 and None not in labels

    @property
    def min_torch(self) -> str | None:
        return None if self.stable is None else next(iter(self.possible or self.resolves_on), None)

    @property
    def range_to_declare(self) -> str | None:
        """None where it needs none, no range would help, or only its builder knows the release."""
        if any(v.loads is False and v.remedy for v in self.verdicts.values()):
            return None
        minors = self.possible
        is_tied = self.stable is False and not self.has_builds_by_release
        if is_tied and len(minors) > 1:
            minors = [minor for minor in minors if minor in self.declared_minors]
        if not minors or (is_tied and len(minors) > 1):
            return None
        if self.stable is None and minors == releases.minors():
            return None
        name = "pytorch " if self.artifact.format == "conda" else "torch"
        return name + spans.specifier(minors, open_ended=self.stable is not False)
