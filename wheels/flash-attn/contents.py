"""Gathers the stand-in for flash-attn.

Its modules go into a folder of their own, which a .pth file puts last on the path. So it overwrites
nothing, and a real flash-attn comes first. Libraries ask the metadata whether flash-attn is there,
so that folder also has a record under each of its names.
"""

from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface
from hatchling.metadata.plugin.interface import MetadataHookInterface

FOLDER = "torchkeel_flash_attn"
# Each one's release, and the modules that it is known by.
STANDS_FOR = {
    "flash_attn": ("2.8.3", "flash_attn"),
    "flash_attn_3": ("3.0.0", "flash_attn_3\nflash_attn_interface"),
}


class Dependencies(MetadataHookInterface):
    def update(self, metadata: dict[str, Any]) -> None:
        version = Path(self.root, "version.py").read_text().split('"')[1]
        metadata["dependencies"] = [f"torchkeel=={version}"]


class Contents(BuildHookInterface[Any]):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        # The sdist has the monorepo's layout beside this file.
        here = Path(self.root)
        top = here if (here / "src").is_dir() else here.parents[1]
        included = build_data["force_include"]
        if self.target_name == "sdist":
            included.update({str(top / name): name for name in (f"src/{FOLDER}", "LICENSE")})
            included[str((here / "version.py").resolve())] = "version.py"
            return
        build_data["extra_metadata"][str(top / "LICENSE")] = "licenses/LICENSE"
        for path in (top / "src" / FOLDER).rglob("*.py"):
            included[str(path)] = str(path.relative_to(top / "src"))
        texts = {f"{FOLDER}.pth": f"{FOLDER}\n"}
        for name, (release, module) in STANDS_FOR.items():
            info = f"{name}-{release}+torchkeel.dist-info"
            record = {
                "METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {release}+torchkeel\n"
                "Summary: Not flash-attn, but torchkeel-flash-attn standing in for it\n",
                "top_level.txt": f"{module}\n",
            }
            # With this, pip removes just the record when it installs the real one.
            record["RECORD"] = "".join(f"{info}/{file},,\n" for file in (*record, "RECORD"))
            texts |= {f"{FOLDER}/{info}/{file}": text for file, text in record.items()}
        self.scratch = TemporaryDirectory()
        for place, (name, text) in enumerate(texts.items()):
            (written := Path(self.scratch.name, str(place))).write_text(text)
            included[str(written)] = name
