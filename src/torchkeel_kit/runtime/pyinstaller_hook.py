"""Has PyInstaller take a package's libraries and manifests, and each backend that is installed.

`keel_install_loader` installs this file as `_pyinstaller/hook-<package>.py`.
"""

import importlib.util
from pathlib import Path

_PACKAGE = Path(__file__).stem.removeprefix("hook-")
_NAMES = (_PACKAGE, *(f"{_PACKAGE}_{backend}" for backend in ("cuda", "rocm", "xpu")))
_INSTALLED = [spec for spec in map(importlib.util.find_spec, _NAMES) if spec is not None]

hiddenimports = [spec.name for spec in _INSTALLED]
excludedimports = ["torchkeel_kit"]
datas = [
    (str(Path(folder, "lib")), f"{spec.name}/lib")
    for spec in _INSTALLED
    for folder in spec.submodule_search_locations or ()
    if Path(folder, "lib").is_dir()
]
