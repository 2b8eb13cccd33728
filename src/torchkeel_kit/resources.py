"""Where the kit's own files are: inside the installed package, or in a checkout of the monorepo."""

from pathlib import Path

_PACKAGE = Path(__file__).resolve().parent
_SHARE = _PACKAGE / "share" / "keel"
ROOT = _SHARE if _SHARE.is_dir() else _PACKAGE.parents[1]

CMAKE = ROOT / "cmake"
PINS = ROOT / "third_party" / "pins.toml"
