"""Where the kit's own files are: inside the installed package, or in a checkout of the monorepo.

The kit's wheel is gathered from this file's list, so it imports nothing of the kit.
"""

from pathlib import Path

PACKAGE = Path(__file__).resolve().parent
SHARE = "share/keel"
ROOT = PACKAGE / SHARE if (PACKAGE / SHARE).is_dir() else PACKAGE.parents[1]

# What the wheel holds under SHARE, at the same paths as in the monorepo.
SHARED = (
    ".github/workflows/keel.yml",
    "LICENSE",
    *(f"ci/{script}" for script in ("audit", "build", "common.sh", "matrix", "ports", "publish")),
    "cmake",
    "recipes/conda_build_config.yaml",
    "recipes/ports",
    "template",
    "third_party/licenses",
    "third_party/pins.toml",
    "wheels/cibuildwheel.toml",
)

CI = ROOT / "ci"
CIBUILDWHEEL = ROOT / "wheels" / "cibuildwheel.toml"
CMAKE = ROOT / "cmake"
CONDA_CONFIG = ROOT / "recipes" / "conda_build_config.yaml"
LICENCE = ROOT / "LICENSE"
LICENCES = ROOT / "third_party" / "licenses"
PINS = ROOT / "third_party" / "pins.toml"
PORTS = ROOT / "recipes" / "ports"
TEMPLATE = ROOT / "template"
WORKFLOW = ROOT / ".github" / "workflows" / "keel.yml"
