"""Works out what the dynamic loader would do with a library after `import torch`."""

import posixpath
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace

from .. import releases
from ..artifacts import layout as layouts
from ..artifacts import sonames
from ..artifacts.elf import Elf
from ..artifacts.layout import Layout
from ..artifacts.model import Binary
from ..releases import exports
from ..releases.symbols import is_own_cpp, is_system, readable
from . import abi, demands, spans
from .code import Code
from .findings import some
from .targets import Target
from .verdicts import Outcome, Verdict, fails, unknown, worst

__all__ = ["Loader", "Outcome"]


@dataclass(frozen=True)
class Loader:
    layout: Layout
    # Of the artifact's libraries and their siblings.
    uses: Mapping[Binary, abi.Use]
    code: Code
    # The dependencies that were not read, and so may bring any library.
    unread: list[str]

    def predict(self, library: Binary, target: Target) -> Verdict:
        """The reason starts with a verb."""
        architecture = library.elf.architecture
        if architecture not in (self.layout.artifact.architectures or {architecture}):
            return fails(f"is built for {architecture}, unlike the package")
        load = _Load(library, self, target)
        absent = [name for name in load.outside if name not in target.libraries]
        if other_builds := [*filter(target.is_of_another_build, absent)]:
            # A shim that PyPI's build gained in a later release is no older in any other build.
            shims = {shim for member in load.members for shim in self.uses[member].shims}
            known = filter(abi.exported_by, shims) if not target.is_installed else ()
            if later := [shim for shim in known if target.minor not in abi.exported_by(shim)]:
                return fails(load.explain(later))
            whose = "this" if target.is_installed else "PyPI's"
            reason = f"needs {some(other_builds, 1)}, which {whose} torch doesn't bring"
            return Verdict(Outcome.OTHER_BUILD, reason)
        if architecture != target.architecture and not target.is_installed:
            facts = target.architecture
            return unknown(f"is built for {architecture}, and keel's facts are of {facts}")
        libraries = [*load.missing_libraries(), *load.unreached_siblings()]
        symbols = [
            problem
            for member in load.members
            # A library that is missing may define any symbol but torch's.
            for problem in load.missing_symbols(member, complete=not libraries)
        ]
        others = [
            problem
            for member in load.members
            for problem in demands.unmet(member, self.layout.artifact, target)
        ]
        # The loader stops at the first fault, but one of another kind is a second thing to fix.
        firsts = [worst(libraries), worst(symbols), worst(others)]
        verdict = worst(firsts)
        reasons = [one.reason for one in firsts if one.reason and one.outcome is verdict.outcome]
        return replace(verdict, reason="; it also ".join(reasons) or None)


class _Load:
    def __init__(self, library: Binary, loader: Loader, target: Target) -> None:
        self.library, self.loader, self.target = library, loader, target
        self.layout = layout = loader.layout
        self.members = layout.scope(library)
        self.needs = [(user, name) for user in self.members for name in layout.needs_outside(user)]
        self.outside = [name for _, name in self.needs]
        provided = target.libraries
        shared = [name for name, entry in provided.items() if entry.loaded == "global"]
        visible = [name for name in dict.fromkeys([*self.outside, *shared]) if name in provided]
        for name in visible:  # It grows as we go.
            visible += [n for n in provided[name].needed if n in provided and n not in visible]
        self.visible = sorted(visible, key=lambda name: not sonames.TORCH.match(name))
        # What the machine itself turns out to supply, and renamed copies of torch's libraries.
        self.found: list[Elf] = [m.elf for m in self.members if sonames.TORCH.match(m.name)]

    def missing_libraries(self) -> Iterator[Verdict]:
        if self.found and not sonames.TORCH.match(self.library.name):
            yield unknown("loads a copy of torch of its own, which may abort beside this one")
        for user, name in self.needs:
            entry = self.target.libraries.get(name)
            if entry and (entry.loaded != "no" or self._reaches(user, entry.path)):
                for version in user.elf.versions_needed.get(name, ()):
                    if entry.versions and version not in entry.versions:
                        yield fails(f"needs version {version} of {name}, which this torch's lacks")
            elif found := self.target.on_disk and self.target.on_disk(user, name):
                self.found.append(found)
            elif entry:
                cause = f"needs {name}, which this torch installs but doesn't load"
                yield self._unless_supplied(name, f"{cause}, and no RPATH leads to it")
            else:
                yield self._not_brought(name)

    def unreached_siblings(self) -> Iterator[Verdict]:
        """Of those that it names, and that only a load ahead of it can supply."""
        layout, code = self.layout, self.loader.code
        reached = {*layout.reached(self.library)}
        if len(reached) == len(layout.closure(self.library)) or layout.artifact.format == "conda":
            return
        runpaths = sorted({folder for one in reached for folder in layouts.search_folders(one)})
        users = sorted(reached, key=lambda one: one.path)
        for user in users:  # It grows as we go.
            for name in user.elf.needed:
                other, entry = layout.sibling(user, name), self.target.libraries.get(name)
                if other is None or other in reached or (entry and entry.loaded != "no"):
                    continue
                # The RUNPATH of a library above leads there, so its author counted on that.
                is_trap = layout.in_folders(runpaths, name)
                # With no code to go by, whoever uses the package is trusted to load in order.
                trusted = not (code.loads_anything or sonames.is_vendors(name) or is_trap)
                if preloaded := trusted or code.preloads(other):
                    users += sorted(layout.reached(other) - reached, key=lambda one: one.path)
                    reached |= layout.reached(other)
                    continue
                owner = layout.owners[other]
                source = "" if owner is layout.artifact else f" of {owner.name}"
                yield Verdict(
                    Outcome.FAILS if preloaded is False else Outcome.UNKNOWN,
                    f"needs {name}{source}, to which no RPATH or RUNPATH of {user.name} leads",
                    remedy=f"Add the folder of {name} to the RUNPATH of {user.name}.",
                )

    def _reaches(self, user: Binary, path: str) -> bool:
        artifact = self.layout.artifact
        folders = (layouts.in_site_packages(artifact, f) for f in layouts.search_folders(user))
        return posixpath.dirname(path) in folders

    def _not_brought(self, name: str) -> Verdict:
        if sonames.is_vendors(name):
            stem = name.partition(".so")[0]
            instead = [other for other in self.target.libraries if other.startswith(f"{stem}.so")]
            brings = f"brings {instead[0]}" if instead else "doesn't bring it"
            return self._unless_supplied(name, f"needs {name}; this torch {brings}")
        if sonames.DRIVER.match(name):
            reason = f"needs {name}, which only a host with a GPU driver has"
            return Verdict(Outcome.UNKNOWN, reason, awaits_driver=True)
        if self.target.on_disk and not self.loader.code.may_open(name):
            return fails(f"needs {name}, which neither the environment nor this machine has")
        if self.layout.artifact.format == "conda":
            return unknown(f"needs {name} from another conda package")
        if self.loader.unread:
            return unknown(f"needs {name} from a dependency or from the host")
        return unknown(f"needs {name} from the host")

    def _unless_supplied(self, name: str, reason: str) -> Verdict:
        """A package may get a vendor's runtime from a dependency, or from one of theirs."""
        if sonames.TORCH.match(name):
            return fails(reason)
        if self.layout.artifact.format == "conda" and not self.target.is_installed:
            return unknown(f"needs {name} from another conda package")
        stem = name.partition(".so")[0].removeprefix("lib").lower().replace("cudart", "runtime")
        for other in self.loader.unread:
            if (other.startswith("nvidia-") and stem in other) or other == "cuda-toolkit":
                return unknown(f"needs {name}, perhaps from {other}")
        # A dependency that supplies one of its libraries may well bring what that one needs.
        strangers = (n for n in self.outside if n not in self.target.libraries)
        foreign = [n for n in strangers if not (sonames.is_vendors(n) or sonames.DRIVER.match(n))]
        if foreign and self.loader.unread:
            return unknown(f"needs {foreign[0]} and {name}, perhaps from its dependencies")
        if name in self.target.libraries and self.loader.code.may_open(name):
            return unknown(f"{reason}, unless its Python code does")
        return fails(reason)

    def _exported(self, symbol: str, libraries: Iterable[str]) -> bool:
        return any(self.target.exports(name, symbol) for name in libraries)

    def missing_symbols(self, member: Binary, *, complete: bool) -> Iterator[Verdict]:
        use = self.loader.uses[member]
        torchs = {*use.shims, *use.unstable}
        missing = [
            symbol
            for symbol in use.open
            if (symbol.name in torchs or (complete and not is_system(symbol.name)))
            and not self._exported(symbol.name, self.visible)
            and not any(symbol.name in elf.exports for elf in self.found)
        ]
        if lacking := [symbol.name for symbol in missing if symbol.name in torchs]:
            yield fails(self.explain(lacking))
        # The data leaves out the C++ symbols of vendors' libraries.
        all_known = all(sonames.TORCH.match(n) or "cudart" in n or "omp" in n for n in self.outside)
        for name, library in missing:
            if name in torchs or (library is None and exports.on_every_host(name)):
                continue
            if library and not name.startswith("_Z"):
                yield fails(f"needs {name}, which this torch's {library} lacks")
            elif is_own_cpp(name) and all_known and self.layout.artifact.name:
                yield fails(f"needs {name}, which nothing that it links defines")
            elif name in use.borrowed:
                yield unknown(
                    f"needs {name}, which this torch doesn't export and a host's libstdc++ may"
                )
            else:
                yield unknown(f"needs {name}, which nothing known to keel defines")

    def explain(self, lacking: list[str]) -> str:
        """Names the symbol that is hardest to get, since that one decides the range."""
        known = releases.minors()

        def first(symbol: str) -> int:
            return min(map(known.index, abi.exported_by(symbol)), default=len(known))

        symbol = max(sorted(lacking), key=first)
        minors, minor = abi.exported_by(symbol), self.target.minor
        shown = readable(symbol)
        owners = (name for name in self.target.libraries if sonames.TORCH.match(name))
        if self.target.is_installed or minor in minors:
            if owner := next((name for name in owners if self._exported(symbol, [name])), None):
                return f"needs {shown}, but doesn't link {owner}, which exports it"
            if minor in minors or minor not in known:
                return f"needs {shown}, which this build of torch lacks"
        if not minors:
            return f"needs {shown}, which no torch from {known[0]} to {known[-1]} exports"
        if known[-1] in minors and known.index(minor) < first(symbol):
            return f"needs {shown}, which torch added in {known[first(symbol)]}"
        return f"needs {shown}, which only torch {spans.describe(minors)} exports"
