"""Gathers the kit's wheel from the folders of the monorepo."""

from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

CONTENTS = {
    "src/torchkeel_kit": "torchkeel_kit",
    "cmake": "torchkeel_kit/share/keel/cmake",
    "third_party/pins.toml": "torchkeel_kit/share/keel/third_party/pins.toml",
}


class Contents(BuildHookInterface[Any]):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        repository = Path(self.root).parents[1]
        build_data["extra_metadata"][str(repository / "LICENSE")] = "licenses/LICENSE"
        # An editable install reads these from the checkout, and copies would shadow them.
        if version != "editable":
            for source, target in CONTENTS.items():
                build_data["force_include"][str(repository / source)] = target
