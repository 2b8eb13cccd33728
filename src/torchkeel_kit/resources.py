"""Where the kit's own files are: inside the installed package, or in a checkout of the monorepo.

The kit's wheel is gathered from this file's list, so it imports nothing of the kit.
"""

from pathlib import Path

PACKAGE = Path(__file__).resolve().parent
SHARE = "share/keel"
ROOT = PACKAGE / SHARE if (PACKAGE / SHARE).is_dir() else PACKAGE.parents[1]

# What the wheel holds under SHARE, at the same paths as in the monorepo.
SHARED = (
    "cmake",
    "third_party/pins.toml",
)

CMAKE = ROOT / "cmake"
PINS = ROOT / "third_party" / "pins.toml"
