"""An environment's packages as each other's dependencies."""

import contextlib
import functools
import posixpath
from dataclasses import replace

from ...artifacts.elf import Elf
from ...artifacts.layout import Layout
from ...artifacts.model import CONDA_TORCH, Artifact, Binary
from ...errors import InputError
from .. import targets
from ..dependencies import modules
from ..dependencies.following import Reading
from ..subject import Setting, Subject
from ..targets import Target
from ..verdicts import LOADS, Verdict, unknown
from .installed import Installed
from .machine import Machine
from .prefix import Prefix

TORCH = {"torch", *CONDA_TORCH}


class Neighbours:
    def __init__(self, environment: Prefix, packages: dict[str, Installed]) -> None:
        self._environment, self._packages = environment, packages
        self._machine, self.reading = Machine(environment), Reading()
        self.torch = self._torch()
        self.subject = functools.cache(self._subject)

    def _torch(self) -> Target | None:
        package = self._packages.get("torch") or self._packages.get("pytorch")
        if package is None:
            return None
        sites = [site for site in self._environment.sites if (site / "torch").is_dir()]
        return self._machine.torch(package.version, (sites or self._environment.sites)[0])

    @functools.cached_property
    def _holders(self) -> dict[str, Installed]:
        others = (package for package in self._packages.values() if package.name not in TORCH)
        return {module: one for one in others for module in modules.among(one.files)}

    def holder(self, module: str, target: Target) -> Artifact | Verdict:
        top = module.partition(".")[0]
        if package := modules.holder(self._holders, module):
            try:
                return package.artifact
            except InputError:
                return unknown(f"imports {top}, and {package.name} {package.version} is damaged")
        # Its files may be in no record, and a .pth file may lead anywhere.
        sites = self._environment.sites
        if any((site / name).exists() for site in sites for name in (top, f"{top}.py")):
            return LOADS
        return unknown(f"imports {top}, which no installed package holds")

    def has_library(self, soname: str) -> bool:
        held = (path for package in self._packages.values() for path in package.libraries)
        return self._machine.has(soname) or soname in map(posixpath.basename, held)

    def judged(self, artifact: Artifact) -> Subject:
        """With what it imports from the others."""
        return self._subject(artifact, follows=True)

    def _subject(self, artifact: Artifact, *, follows: bool = False) -> Subject:
        suppliers = self._suppliers(artifact)
        owners = Layout(artifact, suppliers).owners

        def here(target: Target) -> Target:
            def on_disk(user: Binary, name: str) -> Elf | None:
                path = owners[user].places[user.path]
                found = self._machine.locate(path, name, upgraded=not target.is_installed)
                return found[1] if found else None

            return replace(target, pythons=(self._environment.python,), on_disk=on_disk)

        known = [*map(here, targets.known_for(artifact))]
        imports = functools.partial(self.reading.verdict, self) if follows else None
        setting = Setting(known, self.torch and here(self.torch), suppliers, imports)
        return Subject(artifact, suppliers, setting)

    def _suppliers(self, artifact: Artifact) -> list[Artifact]:
        """Its dependencies, at any depth but not through torch, with a library that it needs."""
        found: list[Artifact] = []
        wanted = Layout(artifact).wanted()
        if artifact.format == "conda" or not wanted:
            return found  # An RPATH leads to each of a conda package's.
        packages, below, queue = self._packages, {}, [artifact]
        for user in queue:  # It grows as we go.
            for name in (dependency.name for dependency in user.dependencies):
                if name in packages and name not in (*TORCH, artifact.name) and name not in below:
                    below[name] = {*map(posixpath.basename, packages[name].libraries)}
                    with contextlib.suppress(InputError):
                        queue.append(packages[name].described)
        while holders := [name for name in below if below[name] & wanted]:
            del below[holders[0]]
            if (other := packages[holders[0]].artifact).format == artifact.format:
                found.append(other)
                wanted = Layout(artifact, found).wanted()
        return found
