"""What one library takes from torch."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass

from .. import releases
from ..artifacts import sonames
from ..artifacts.elf import Import
from ..artifacts.layout import Layout
from ..artifacts.model import Binary
from ..releases import exports
from ..releases.symbols import is_python, is_shim, is_std, is_system, is_torch_cpp


@dataclass(frozen=True)
class Use:
    links_torch: bool
    shims: list[str]
    # torch's symbols outside the stable ABI.
    unstable: list[str]
    # Of the C++ standard library, which some libtorch happens to export.
    borrowed: list[str]
    # What no sibling, no system library and not Python supplies, torch's symbols included.
    open: list[Import]

    @property
    def stable(self) -> bool | None:
        return not self.unstable if self.links_torch else None

    @functools.cached_property
    def resolves_on(self) -> list[str]:
        """The minor releases that export every torch symbol that it uses."""
        used = {*self.shims, *self.unstable} - {*releases.XPU_SHIMS}
        found = [exported_by(symbol) for symbol in used]
        return [minor for minor in releases.minors() if all(minor in minors for minors in found)]

    @property
    def min_torch(self) -> str | None:
        return next(iter(self.resolves_on), None) if self.links_torch else None


@functools.cache
def torch_libraries() -> list[str]:
    """Those of any known release. The first has most of the symbols."""
    known = (name for minor in releases.minors() for name in releases.release(minor).libraries)
    return list(dict.fromkeys(["libtorch_cpu.so", *filter(sonames.TORCH.match, known)]))


@functools.cache
def exported_by(symbol: str) -> frozenset[str]:
    """The minor releases in which one of torch's own libraries exports `symbol`."""
    found: frozenset[str] = frozenset()
    everywhere = len(releases.minors())
    for soname in torch_libraries():
        found |= exports.table(soname).minors_with(symbol)
        if len(found) == everywhere:
            break
    return found


def use_of(library: Binary, layout: Layout, users: Mapping[Binary, set[Binary]]) -> Use:
    """`users` has those that bring each library in. It sees all that they bring in with it."""
    scope = set(layout.scope(library))

    def is_supplied(name: str) -> bool:
        exporters = layout.exporters[name].keys()
        return not exporters.isdisjoint(scope) or any(
            not users[library].isdisjoint(users.get(other, ())) for other in exporters
        )

    left = [
        symbol
        for symbol in library.elf.imports
        if not (symbol.library and sonames.is_system(symbol.library))
        and not is_python(symbol.name)
        and not is_supplied(symbol.name)
    ]
    names = [s.name for s in left if s.library is None or sonames.TORCH.match(s.library)]
    names_torch = any(map(sonames.TORCH.match, library.elf.needed))
    # Without a link to torch, a name such as torch_init could be anyone's.
    shims = [n for n in names if is_shim(n) and (names_torch or n[0] == "a" or exported_by(n))]
    unstable: list[str] = []
    borrowed: list[str] = []
    for name in names:
        if is_torch_cpp(name):
            unstable.append(name)
        elif names_torch and not is_shim(name) and not is_system(name) and exported_by(name):
            (borrowed if is_std(name) else unstable).append(name)
    links_torch = bool(names_torch or shims or unstable)
    return Use(links_torch, sorted(shims), sorted(unstable), sorted(borrowed), left)
