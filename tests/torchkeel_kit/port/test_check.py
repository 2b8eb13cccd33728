"""`keel port --check` lists all that stands in the way, each thing once."""

import json
import os

import pytest

from .porting import package, port

pytestmark = pytest.mark.network

SOURCES = {
    "a.cpp": """
        #include <torch/extension.h>
        #include <ATen/native/TensorIterator.h>
        #include <torch/csrc/jit/python/pybind.h>
        #include "own.h"
        at::Tensor f(at::Tensor x) {
          at::TensorIteratorConfig config;
          auto* inside = x.unsafeGetTensorImpl();
          config.add_output(x);
          return at::no_such_thing(x, inside);
        }
        TORCH_LIBRARY(tiny, m) { m.def("g", [](std::set<int64_t> values) { return values; }); }
        int size(PyObject* list) { return PyList_GET_SIZE(list); }
        """,
    "own.h": """
        template <class T> void unused(T) { TORCH_NO_SUCH_MACRO(1); }
        inline auto module() { return torch::nn::Linear(1, 2); }
        """,
    "b.cpp": '#include "../left/out.h"\n',
    "tiny_code/__init__.py": "import torch\n\n@torch.jit.script\ndef f(): pass\n",
}


def test_everything_is_listed_at_once(tmp_path):
    extension = 'CppExtension("tiny", ["a.cpp", "b.cpp", "gone.cpp"])'
    folder = package(tmp_path, SOURCES, extension, more='packages=["tiny_code"]')
    report = json.loads(port(folder, "--check", "--json", status=1).stdout)
    found = [
        (one["file"], one["line"], one["code"], one["message"].split()[0])
        for one in report["obstacles"]
    ]
    assert found == [
        ("a.cpp", 2, "unsupported-header", "<ATen/native/TensorIterator.h>"),
        ("a.cpp", 3, "unsupported-header", "<torch/csrc/jit/python/pybind.h>"),
        ("a.cpp", 6, "unsupported-api", "at::TensorIteratorConfig"),
        ("a.cpp", 7, "unsupported-api", "at::Tensor::unsafeGetTensorImpl"),
        ("a.cpp", 9, "unsupported-api", "at::no_such_thing"),
        ("a.cpp", 11, "unsupported-api", "an"),
        ("a.cpp", 12, "python-api", "PyList_GET_SIZE"),
        ("b.cpp", 1, "missing-file", "../left/out.h"),
        ("own.h", 1, "unsupported-api", "TORCH_NO_SUCH_MACRO"),
        ("own.h", 2, "unsupported-api", "torch::nn"),
        ("setup.py", None, "missing-file", "its"),
    ]
    assert all(one["remedy"] for one in report["obstacles"])
    assert [(one["file"], one["line"]) for one in report["warnings"]] == [
        ("tiny_code/__init__.py", 3)
    ]


def test_a_build_says_the_same_in_one_line(tmp_path):
    source = "#include <c10/util/Half.h>\nint f() { return c10::no_such_thing(); }\n"
    done = port(package(tmp_path / "tiny", {"a.cpp": source}), "--out", tmp_path / "dist", status=1)
    assert done.stderr.splitlines()[-1].startswith("a.cpp:2: c10::no_such_thing is not supported")
    assert "error:" not in done.stderr.replace("keel: error:", "")
    assert not [*(tmp_path / "dist").iterdir()]


def test_a_function_that_nothing_defines(tmp_path):
    source = 'int elsewhere();\nextern "C" int f() { return elsewhere(); }\n'
    done = port(package(tmp_path, {"a.cpp": source}), "--out", tmp_path / "dist", status=1)
    assert "nothing defines elsewhere()" in done.stderr


def test_a_package_that_is_fine(tmp_path):
    assert port(package(tmp_path), "--check").stdout.startswith("Nothing stands in the way")


@pytest.mark.backend
def test_cuda_sources_are_checked_too(tmp_path):
    source = """
        #include <ATen/cuda/CUDAContext.h>
        __global__ void kernel(float* x) { *x = 1; }
        void run(at::Tensor x) {
          kernel<<<1, 1, 0, at::cuda::getCurrentCUDAStream()>>>(x.data_ptr<float>());
          at::cuda::no_such_thing();
        }
        """
    folder = package(tmp_path, {"a.cu": source}, 'CUDAExtension("tiny", ["a.cu"])')
    done = port(folder, "--check", status=1, env={**os.environ, "MAX_JOBS": "1"})
    assert done.stdout.splitlines()[0].startswith(
        "a.cu:5: at::cuda::no_such_thing is not supported"
    )
    assert len(done.stdout.splitlines()) == 1
