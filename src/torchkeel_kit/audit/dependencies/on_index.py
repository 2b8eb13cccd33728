"""The dependencies that an installer would fetch today. Only those imported are downloaded."""

import functools
import posixpath
from collections.abc import Sequence
from dataclasses import replace

import unearth

from ...artifacts import declared
from ...artifacts.model import Artifact
from ...errors import InputError
from ..fetching import Index, OfflineError
from ..subject import Setting, Subject
from ..targets import Target
from ..verdicts import LOADS, Verdict, unknown
from . import modules


class OnIndex:
    def __init__(
        self, index: Index, artifact: Artifact, named: Sequence[Artifact], setting: Setting
    ) -> None:
        """The artifacts `named` stand in for the index's packages of the same names."""
        self._index, self._artifact, self._named = index, artifact, named
        self._setting = replace(setting, imports=None)
        self.subject = functools.cache(self._subject)

    @functools.cached_property
    def _links(self) -> dict[str, unearth.Link] | None:
        return self._index.dependencies(self._artifact, self._named)

    @functools.cached_property
    def _files(self) -> dict[str, list[str]]:
        return self._index.contents(self._links or {})

    @functools.cached_property
    def _holders(self) -> dict[str, str | Artifact]:
        found = {
            module: name for name in self._files for module in modules.among(self._files[name])
        }
        others = (other for other in self._named if other is not self._artifact)
        return {**found, **{m: other for other in others for m in modules.among(other.files)}}

    def holder(self, module: str, target: Target) -> Artifact | Verdict:
        name = modules.holder(self._holders, module)
        if isinstance(name, Artifact):
            return name
        if self._links is None:
            return unknown(f"imports {module}, and its dependencies don't resolve to wheels")
        if name is None:
            return LOADS  # What it doesn't declare is torch's, or its user's to install.
        try:
            return self._wheel(name, self._links[name], target)
        except OfflineError:
            raise
        except InputError as error:
            return unknown(f"imports {module}, which can't be read ({str(error).rstrip('.')})")

    def _wheel(self, name: str, link: unearth.Link, target: Target) -> Artifact:
        newest = self._index.read(link)
        if declared.admit(newest.torch_requirements, target.version):
            return newest
        # An installer goes back to a release that is for this torch, if there is one.
        suiting = self._index.dependencies(self._artifact, self._named, target.version) or {}
        return self._index.read(suiting[name]) if name in suiting else newest

    def has_library(self, soname: str) -> bool:
        every = (*self._files.values(), *(other.files for other in self._named))
        return any(posixpath.basename(path).startswith(soname) for paths in every for path in paths)

    def _subject(self, artifact: Artifact) -> Subject:
        suppliers = self._index.suppliers(artifact, self._named)
        return Subject(artifact, self._named, replace(self._setting, suppliers=suppliers))
