"""An index of small stand-ins for torch, so that a cell takes a moment to set up."""

from ..audit import builders as make

_PACKAGE = """
import ctypes, os, pathlib, types
_lib = pathlib.Path(__file__).parent / "lib"
ctypes.CDLL(str(_lib / "libgomp.so.1"), os.RTLD_GLOBAL)
ctypes.CDLL(str(_lib / "libtorch_cpu.so"))
__version__ = "{version}"
version = types.SimpleNamespace(cuda="13.0", hip=None)
cuda = types.SimpleNamespace(is_available=lambda: "FAKE_GPU" in os.environ)
"""
_TAG = ".".join(f"cp3{minor}" for minor in range(10, 15)) + "-none-manylinux_2_28_x86_64"


def publish(root, wheel):
    """Lists `wheel`, which lies in its project's folder under `root`."""
    with (root / wheel.parent.name / "index.html").open("a") as page:
        page.write(f'<a href="{wheel.name}">{wheel.name}</a>\n')


def index(root, shims_by_version) -> str:
    for version, shims in shims_by_version.items():
        files = {
            "torch/__init__.py": _PACKAGE.format(version=version),
            "torch/lib/libtorch_cpu.so": make.library(defines=shims, soname="libtorch_cpu.so"),
            "torch/lib/libtorch_cuda_linalg.so": make.library(),
            "torch/lib/libgomp.so.1": make.library(defines=("stand_in",)),
        }
        publish(
            root, make.wheel(root / "torch", files, (), name="torch", version=version, tag=_TAG)
        )
    return root.as_uri()
