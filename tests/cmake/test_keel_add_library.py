"""`keel_add_library`, on a small project."""

import json
import shutil

import pytest

from processes import output_of
from projects import OP, cmake, write_project
from torchkeel_kit import vendor

pytestmark = pytest.mark.network

# torch 2.13 added this shim. Declaring it by hand gets past the headers' version gate.
NEW_SHIM = """
extern "C" const char* torch_exception_get_what();
const char* const last_error = torch_exception_get_what();
"""


@pytest.mark.parametrize(("floor", "builds"), [("2.12", False), ("2.13", True)])
def test_a_shim_newer_than_torch_min_fails_the_link(tmp_path, floor, builds):
    write_project(tmp_path, f"BACKEND cpu TORCH_MIN {floor} SOURCES op.cpp", NEW_SHIM)
    built, output = cmake(tmp_path, tmp_path / "build")
    assert built == builds, output
    assert ("undefined reference to `torch_exception_get_what'" in output) != builds


def test_a_call_newer_than_torch_min_fails_to_compile(tmp_path):
    write_project(tmp_path, source=OP + "bool f(keel::Tensor t) { return t.has_storage(); }")
    built, output = cmake(tmp_path, tmp_path / "build")
    assert not built
    assert "has_storage" in output


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("BACKEND tpu SOURCES op.cpp", "BACKEND is 'tpu'. Choose from: cpu, cuda, rocm, xpu"),
        ("BACKEND cpu TORCHMIN 2.10 SOURCES op.cpp", "can't use 'TORCHMIN;2.10'"),
        ("BACKEND cpu TORCH_MIN 2.9 SOURCES op.cpp", "TORCH_MIN can't be 2.9. Choose from: 2.10,"),
        ("BACKEND cpu SOURCES op.cpp USES cutlas", "Did you mean 'cutlass'?"),
        ("BACKEND cuda SOURCES op.cpp", "The cuda backend needs nvcc"),
    ],
)
def test_a_mistake_stops_the_configure_step(tmp_path, arguments, message):
    write_project(tmp_path, arguments)
    built, output = cmake(tmp_path, tmp_path / "build", CUDACXX="/bin/false")
    assert not built
    assert message in output


LOAD = """
import importlib, torch, demo
print(demo.BACKENDS["cpu"].reason)
print(importlib.reload(demo).BACKENDS["cpu"].reason)
"""


def test_a_namespace_that_is_taken_is_refused_and_does_not_crash(tmp_path):
    # Behind a macro and in a C++ namespace, where no search of the sources would find it.
    source = """
        #include <torch/csrc/stable/library.h>
        #define DEFINE(name) STABLE_TORCH_LIBRARY(name, m) { m.def("f(Tensor x) -> Tensor"); }
        namespace inner { DEFINE(NAME) }
    """
    write_project(tmp_path, source=source)

    def reasons(name, first=""):
        built, output = cmake(tmp_path, tmp_path / "build", f"-DCMAKE_CXX_FLAGS=-DNAME={name}")
        assert built, output
        shutil.copy(tmp_path / "demo/__init__.py", tmp_path / "build/site/demo")
        return set(output_of(first + LOAD, path=[tmp_path / "build/site"]).splitlines())

    (reason,) = reasons("sparse")
    assert "defines the operator namespace 'sparse', which torch or another" in reason
    assert reasons("mine") == {"None"}
    (reason,) = reasons("mine", "import torch; other = torch.library.Library('mine', 'DEF')")
    assert "namespace 'mine'" in reason


def test_installing_again_leaves_the_manifest_alone(tmp_path):
    """An editable install does so at each import, while other processes load the package."""
    write_project(tmp_path)
    manifest = tmp_path / "build/site/demo/lib/cpu/libdemo_ops.json"
    changes = set()
    for _ in range(2):
        built, output = cmake(tmp_path, tmp_path / "build")
        assert built, output
        changes.add(manifest.stat().st_mtime_ns)
    assert len(changes) == 1


def test_headers_from_a_folder_that_the_user_names(tmp_path):
    own = shutil.copytree(vendor.resolve(vendor.pin("torch"), tmp_path).include, tmp_path / "own")
    (own / "marker.h").touch()
    write_project(tmp_path, source="#include <marker.h>\n")
    built, output = cmake(tmp_path, tmp_path / "build", f"-DKEEL_TORCH_DIR={own}")
    assert built, output
    manifest = json.loads((tmp_path / "build/site/demo/lib/cpu/libdemo_ops.json").read_text())
    digest = vendor.pin("torch").sha256
    assert manifest["headers"] == {"torch": {"version": None, "origin": "folder", "sha256": digest}}
