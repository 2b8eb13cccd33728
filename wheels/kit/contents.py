"""Gathers the kit's wheel and sdist from the folders of the monorepo."""

import runpy
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

PACKAGE = "src/torchkeel_kit"


class Contents(BuildHookInterface[Any]):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        # An editable install reads these from the checkout, and copies would shadow them.
        if version == "editable":
            return
        # The sdist has the monorepo's layout beside this file.
        here = Path(self.root)
        top = here if (here / PACKAGE).is_dir() else here.parents[1]
        resources = runpy.run_path(str(top / PACKAGE / "resources.py"))
        in_wheel = {
            name: f"torchkeel_kit/{resources['SHARE']}/{name}" for name in resources["SHARED"]
        }
        for source, target in {PACKAGE: "torchkeel_kit", **in_wheel}.items():
            is_wheel = self.target_name == "wheel"
            build_data["force_include"][str(top / source)] = target if is_wheel else source
