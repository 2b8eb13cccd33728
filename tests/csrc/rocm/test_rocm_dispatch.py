"""Which kernel a GPU gets. That is host code, so it needs no wheel with code for that GPU."""

import shlex
import subprocess

import pytest

from projects import REPOSITORY
from torchkeel_kit import vendor
from torchkeel_kit.build import toolchain

pytestmark = pytest.mark.backend

PROGRAM = """
#include <cstdio>
#include <cstring>

#include "rocm/context.cpp"
#include "rocm/dispatch.cpp"

const char* const kGpus[] = {"gfx90a:sramecc+:xnack-", "gfx942"};

hipError_t hipSetDevice(int) { return hipSuccess; }
hipError_t hipGetLastError() { return hipSuccess; }
const char* hipGetErrorString(hipError_t) { return ""; }
hipError_t hipGetDeviceProperties(hipDeviceProp_t* properties, int index) {
  std::strcpy(properties->gcnArchName, kGpus[index]);
  return hipSuccess;
}

namespace torchkeel {
template <class T>
void rocm::grouped_ck(const GroupedProblem&, const Context&) { std::puts("ck"); }
namespace gpu {
template <class T>
void grouped_portable(const GroupedProblem&, const Context&) { std::puts("portable"); }
template <class T>
void mark_bad_offsets(const GroupedProblem&, const Context&) {}
}
}

int main() {
  using namespace torchkeel;
  for (const int index : {0, 1}) {
    for (const DType dtype : {DType::kFp16, DType::kBf16}) {
      const GroupedProblem::Operand dense{nullptr, 0, 0, 64, 1};
      const GroupedProblem p{dtype, GroupedProblem::Ragged::kM, {}, 1, 1, 64, 64, 64,
                             dense, dense, dense};
      rocm::grouped_gemm(p, rocm::make_context(index, nullptr, {}));
    }
  }
}
"""

RECEIPT = """
inline constexpr std::string_view kUnits[] = {
    "grouped_ck.fp16", "grouped_ck.bf16", "grouped_gpu.fp16", "grouped_gpu.bf16"};
inline constexpr Omission kOmissions[] = {{}};
"""


def test_float16_avoids_the_matrix_cores_that_flush_its_subnormal_numbers(tmp_path):
    (tmp_path / "keel_gpu_targets.inc").write_text('"gfx90a", "gfx942"')
    (tmp_path / "keel_receipt.inc").write_text(RECEIPT)
    (tmp_path / "main.cpp").write_text(PROGRAM)
    folders = ".", REPOSITORY / "csrc", REPOSITORY / "src" / "torchkeel_kit" / "include"
    command = [
        *shlex.split(toolchain.environment("cpu")["CXX"]),
        *("-std=c++20", "-DKEEL_BACKEND_ROCM", "-D__HIP_PLATFORM_AMD__", "main.cpp"),
        # Attention's kernels are left undefined, so the code that calls them must be dropped.
        *("-ffunction-sections", "-Wl,--gc-sections"),
        *(
            f"-I{folder}"
            for folder in (*folders, vendor.resolve(vendor.pin("hip"), REPOSITORY).include)
        ),
    ]
    subprocess.run(command, cwd=tmp_path, check=True)
    paths = subprocess.check_output([tmp_path / "a.out"], text=True).split()
    assert paths == ["portable", "ck", "ck", "ck"]
