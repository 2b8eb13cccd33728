// Chooses the kernel for a grouped GEMM on the CPU.
#include <keel/receipt.h>

#include "common/kernel_name.h"
#include "common/kernels.h"
#include "cpu/grouped/schedule.h"

namespace torchkeel::cpu {
namespace {

template <class T, class Input>
BlockKernel<Input> choose_kernel(Path path, bool suits_pairs = true) {
  constexpr const char* kFamily = std::is_same_v<Input, Matrix> ? "grouped" : "grouped_scaled";
  BlockKernel<Input> kernel{};
  with_isa(path, [&](auto isa) {
    using Isa = decltype(isa);
    if constexpr (keel::receipt::has(KernelName(kFamily, Isa::kKernels), kTypeName<T>)) {
      if constexpr (!Isa::kHasPairs) {
        kernel = {vector_block<Isa, T, Input>, kFlatRows<Isa>};
      } else if (suits_pairs) {
        kernel = {pair_block<Isa, T, Input>, kFlatRows<Isa>};
      }
    }
    return kernel.run != nullptr;
  });
  return kernel;
}

// Whether torch's GEMM is the faster one. It blocks for the last-level cache and we don't, which
// pays once all three dimensions are large. In 16-bit types it is seldom fast.
bool prefers_library(const Gemm& g, DType dtype, Path path) {
  auto has_fast_bf16 = [](auto isa) { return decltype(isa)::kHasFastLibraryBf16; };
  const bool is_fast =
      size_of(dtype) > 2 || (dtype == DType::kBf16 && with_isa(path, has_fast_bf16));
  return is_fast && std::min({g.m, g.n, g.k}) >= 1024;
}

// The size of C if it has no gaps, or else 0.
size_t dense_result_bytes(const GroupedProblem& p) {
  const int64_t groups = p.ragged == GroupedProblem::Ragged::kK ? p.groups : 1;
  const int64_t count = groups * p.batch * p.m * p.n;
  const int64_t extent =
      (groups - 1) * p.c.group + (p.batch - 1) * p.c.batch + (p.m - 1) * p.c.row + p.n;
  return count == extent ? count * size_of(p.dtype) : 0;
}

}  // namespace

void grouped_gemm(const GroupedProblem& p, const Context& context) {
  expect_writes(p.c.data, dense_result_bytes(p));
  auto choose = [&](auto type) { return choose_kernel<decltype(type), Matrix>(context.path); };
  Schedule<GroupedProblem, Matrix> schedule(p, with_dtype(p.dtype, choose), context);
  for (int64_t group = 0; group < p.parts(); ++group) {
    const Span span = p.span(group);
    const Gemm g = p.gemm(group, span, 0, size_of(p.dtype));
    if (prefers_library(g, p.dtype, context.path)) {
      context.library_gemm(p.dtype, g, p.batch, {p.a.batch, p.b.batch, p.c.batch});
    } else if (g.m > 0) {
      schedule.add(group, span, g);
    }
  }
  schedule.run<BlockScratch>(context);
}

void grouped_gemm(const ScaledProblem& p, const Context& context) {
  expect_writes(p.c.data, dense_result_bytes(p));
  const bool suits_pairs = p.of_a.bytes != ByteType::kNone || p.of_a.dtype == DType::kBf16;
  auto choose = [&](auto type) {
    return choose_kernel<decltype(type), ScaledMatrix>(context.path, suits_pairs);
  };
  Schedule<ScaledProblem, ScaledMatrix> schedule(p, with_dtype(p.dtype, choose), context);
  for (int64_t group = 0; group < p.parts(); ++group) {
    const Span span = p.span(group);
    if (span.size() > 0) schedule.add(group, span, p.gemm(group, span, 0, size_of(p.dtype)));
  }
  schedule.run<ScaledScratch>(context);
}

}  // namespace torchkeel::cpu
