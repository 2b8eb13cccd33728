"""Gathers the kit's wheel and sdist from the folders of the monorepo."""

import runpy
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

PACKAGE = "src/torchkeel_kit"


class Contents(BuildHookInterface[Any]):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        # The sdist has the monorepo's layout beside this file.
        here = Path(self.root)
        top = here if (here / PACKAGE).is_dir() else here.parents[1]
        resources = runpy.run_path(str(top / PACKAGE / "resources.py"))
        included = build_data["force_include"]
        if self.target_name == "sdist":
            for name in (PACKAGE, *resources["SHARED"]):
                included[str(top / name)] = name
            included[str((here / "version.py").resolve())] = "version.py"
            return
        build_data["extra_metadata"][str(top / "LICENSE")] = "licenses/LICENSE"
        # An editable install reads these from the checkout, and copies would shadow them.
        if version != "editable":
            included[str(top / PACKAGE)] = "torchkeel_kit"
            for name in resources["SHARED"]:
                included[str(top / name)] = f"torchkeel_kit/{resources['SHARE']}/{name}"
