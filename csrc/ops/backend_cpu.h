// Lends the CPU kernels torch's threads and torch's GEMM.
#pragma once

#include <keel/binding.h>
#include <torch/csrc/inductor/aoti_torch/generated/c_shim_cpu.h>

#include "common/kernels.h"
#include "ops/dtypes.h"

namespace torchkeel {

class Launch {
 public:
  explicit Launch(const keel::Call&) : context_{cpu::choose_path(), threads(), run_workers, gemm} {}

  const cpu::Context& context() const { return context_; }

 private:
  static int threads() {
    uint32_t count = 1;
    TORCH_ERROR_CODE_CHECK(torch_get_num_threads(&count));
    return count;
  }

  static void run_workers(int workers, void (*work)(int, void*), void* argument) {
    auto range = [&](int64_t begin, int64_t end) {
      for (int64_t worker = begin; worker < end; ++worker) work(worker, argument);
    };
    auto call = [](int64_t begin, int64_t end, void* f) {
      (*static_cast<decltype(range)*>(f))(begin, end);
    };
    TORCH_ERROR_CODE_CHECK(torch_parallel_for(0, workers, 1, call, &range));
  }

  static void gemm(DType dtype, const Gemm& g, int64_t batch, const int64_t (&strides)[3]) {
    const auto code =
        torch::stable::detail::to<int32_t>(torch::stable::detail::from(scalar_type(dtype)));
    auto view = [&](const Matrix& matrix, int64_t rows, int64_t cols, int64_t stride) {
      // torch takes its fast route only if even a batch of one has the stride of a dense batch.
      const int64_t sizes[] = {batch, rows, cols};
      const int64_t steps[] = {batch == 1 ? rows * cols : stride, matrix.row, matrix.col};
      AtenTensorHandle handle = nullptr;
      TORCH_ERROR_CODE_CHECK(aoti_torch_create_tensor_from_blob(
          matrix.data, 3, sizes, steps, 0, code, aoti_torch_device_type_cpu(), -1, &handle));
      return keel::Tensor(handle);
    };
    const keel::Tensor a = view(g.a, g.m, g.k, strides[0]), b = view(g.b, g.k, g.n, strides[1]);
    const keel::Tensor c = view(g.c, g.m, g.n, strides[2]);
    TORCH_ERROR_CODE_CHECK(aoti_torch_cpu_bmm_out(c.get(), a.get(), b.get()));
  }

  cpu::Context context_;
};

}  // namespace torchkeel
