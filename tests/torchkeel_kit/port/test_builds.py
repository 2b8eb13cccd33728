"""A package's own build settings, CUDA, conda, and real packages."""

import json
import os
import shlex
import shutil
import sys
from pathlib import Path

import pytest
from rattler.package_streaming import extract

from processes import output_of
from projects import REPOSITORY
from shell import sh
from torchkeel_kit import resources
from torchkeel_kit.artifacts import reader

from .porting import MODULE, package, port

pytestmark = pytest.mark.network
KEEL = f"{sys.executable} -m torchkeel_kit"

OWN_COMMANDS = """
from pathlib import Path
import torch
from wheel.bdist_wheel import bdist_wheel
assert torch.__version__ >= "2.4" and not torch.cuda.is_available()

class Download(bdist_wheel):
    def run(self):
        raise SystemExit("this would fetch a wheel for one torch")

class BuildExtension(BuildExtension):
    def build_extensions(self):
        self.extensions[0].define_macros.append(("LATE", 20))
        super().build_extensions()
"""


def test_a_scripts_own_commands_flags_and_c_sources(tmp_path):
    sources = {
        "a.cpp": MODULE.replace(
            "return 1", "return PyLong_AsLong(py::cast(LATE).ptr()) + in_c()"
        ).replace("PYBIND11_M", 'extern "C" int in_c();\nPYBIND11_M'),
        "b.c": "#include <own.h>\n#ifdef __AVX2__\n#error\n#endif\n"
        "int in_c(void) { int new = OWN; return new; }",
        "some headers/own.h": "#define OWN FLAG",
    }
    extension = """CppExtension(
        "tiny", ["a.cpp", "b.c"], include_dirs=[Path("some headers").absolute()],
        extra_compile_args=["-DFLAG=3", "-march=native", "-std=c++14"], libraries=["c10", "m"])"""
    folder = package(tmp_path / "a folder", sources, extension, OWN_COMMANDS)
    script = (
        (folder / "setup.py")
        .read_text()
        .replace('{"build_ext"', '{"bdist_wheel": Download, "build_ext"')
    )
    (folder / "setup.py").write_text(script)
    shutil.unpack_archive(port(folder, "--out", tmp_path).stdout.strip(), tmp_path / "site", "zip")
    assert output_of("import torch, tiny; print(tiny.one())", path=[tmp_path / "site"]) == "23"


def test_a_script_that_fails_is_quoted(tmp_path):
    done = port(package(tmp_path, before="import not_installed"), "--check", status=1)
    assert "No module named 'not_installed'" in done.stderr
    assert "--build-requires" in done.stderr


ON_A_GPU = """
#include <ATen/cuda/Atomic.cuh>
#include <ATen/cuda/CUDAContext.h>
#include <ATen/cuda/CUDAEvent.h>
#include <ATen/cuda/CUDAGeneratorImpl.h>
#include <ATen/cuda/DeviceUtils.cuh>
#include <ATen/cuda/detail/IndexUtils.cuh>
#include <ATen/cuda/detail/KernelUtils.h>
#include <c10/cuda/CUDAGuard.h>
#include <torch/extension.h>

template <class T>
__global__ void add_up(torch::PackedTensorAccessor32<T, 1, torch::RestrictPtrTraits> x, T* sum) {
  CUDA_KERNEL_LOOP(i, x.size(0)) gpuAtomicAdd(sum, WARP_SHFL(x[i], threadIdx.x));
}

torch::Tensor total(torch::Tensor x) {
  const at::cuda::CUDAGuard guard(x.device());
  auto sum = torch::zeros({}, x.options());
  AT_DISPATCH_FLOATING_TYPES_AND_HALF(x.scalar_type(), "total", [&] {
    add_up<<<1, 32, 0, at::cuda::getCurrentCUDAStream()>>>(
        x.packed_accessor32<scalar_t, 1, torch::RestrictPtrTraits>(), sum.data_ptr<scalar_t>());
  });
  C10_CUDA_KERNEL_LAUNCH_CHECK();
  return sum;
}

float length(torch::Tensor x) {
  float found;
  cublasHandle_t handle = at::cuda::getCurrentCUDABlasHandle();
  TORCH_CUDABLAS_CHECK(cublasSnrm2(handle, x.numel(), x.data_ptr<float>(), 1, &found));
  return found;
}

PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) { m.def("total", total).def("length", length); }
"""
USE = """
import torch, tiny
try:
    tiny.total(torch.ones(32))
except RuntimeError as error:
    assert "non-CUDA" in str(error)
else:
    raise AssertionError
if torch.cuda.is_available():
    x = torch.full((64,), 2.0, device="cuda")
    with torch.cuda.stream(torch.cuda.Stream()):
        assert (tiny.total(x.half()).item(), tiny.length(x)) == (128, 16)
"""


@pytest.fixture(scope="module")
def for_cuda(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cuda")
    before = "import torch\nhere = '%d%d' % torch.cuda.get_device_capability()"
    extension = """CUDAExtension("tiny", ["a.cu"], libraries=["cublas"],
        extra_compile_args={"nvcc": ["-gencode", f"arch=compute_{here},code=sm_{here}"]})"""
    package(folder, {"a.cu": ON_A_GPU}, extension, before, more="license='MIT'")
    variables = {**os.environ, "TORCH_CUDA_ARCH_LIST": "8.0 9.0+PTX"}
    return Path(port(folder, "--out", folder / "dist", env=variables).stdout.strip())


@pytest.mark.backend
def test_a_cuda_port_suits_both_majors_and_every_gpu_asked_for(for_cuda):
    assert for_cuda.name.startswith("tiny-0.3+keel.cuda-")
    (audit,) = json.loads(sh(f"{KEEL} audit --json {for_cuda}", for_cuda.parent))["artifacts"]
    (library,) = audit["libraries"]
    assert audit["findings"] == []
    assert library["gpu_targets"] == ["sm_80", "sm_90", "compute_90"]
    assert not any(
        "cublas" in name or "cudart" in name
        for name in reader.read(for_cuda).libraries[0].elf.needed
    )


@pytest.mark.slow
def test_a_cuda_port_for_aarch64(for_cuda, tmp_path):
    variables = {**os.environ, "KEEL_CUDA_TARGETS": "sm_90a"}
    done = port(for_cuda.parents[1], "--arch", "aarch64", "--out", tmp_path, env=variables)
    assert done.stdout.endswith("-manylinux_2_28_aarch64.whl\n")
    assert "licence" not in done.stderr


@pytest.mark.slow
def test_a_cuda_port_runs_beside_both_majors(for_cuda):
    sh(
        f"{KEEL} matrix {for_cuda} --test {shlex.quote(shlex.join(['python', '-c', USE]))}",
        for_cuda.parent,
    )


@pytest.mark.slow
def test_a_conda_package_keeps_the_packages_words_as_text(tmp_path):
    words = "{{ 6 * 7 }} # [win] {% if"
    folder = package(tmp_path, more=f"description={words!r}")
    made = port(folder, "--format", "conda", "--out", tmp_path / "dist").stdout.strip()
    assert Path(made).name == "tiny-0.3+keel.cpu-abi3_0.conda"
    test = shlex.quote("python -c 'import torch, tiny; assert tiny.one() == 1'")
    sh(f"{KEEL} matrix {made} --test {test}", tmp_path)
    extract(made, tmp_path / "held")
    assert json.loads((tmp_path / "held/info/about.json").read_text())["summary"] == words


def test_a_real_package_passes_its_checks(tmp_path):
    wheel = port("torch-spline-conv", "--backend", "cpu", "--out", tmp_path).stdout.strip()
    shutil.unpack_archive(wheel, tmp_path / "site", "zip")
    checks = f"{resources.PORTS}/checks/check_spline_conv.py"
    sh(
        f"{sys.executable} -m pytest -q -p no:cacheprovider {checks}",
        tmp_path,
        PYTHONPATH=tmp_path / "site",
    )


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted(path.stem for path in resources.PORTS.glob("*.toml")))
def test_every_recipe_is_built_tested_and_published(name, tmp_path):
    sh(
        f"{REPOSITORY}/ci/ports site {name}",
        tmp_path,
        Path(sys.executable).parent,
        KEEL_CUDA_TARGETS="sm_90a",
    )
    assert {path.suffix for path in (tmp_path / "site").rglob("*+keel.cuda*")} >= {".whl", ".conda"}
