// Chooses the kernel for a grouped GEMM on XPU.
#include "gpu/grouped/dispatch.h"

#include "common/kernels.h"
#include "xpu/grouped/table.h"

namespace torchkeel::xpu {
namespace {

// A block load reads a matrix that starts at a multiple of 64 bytes, and is at least that wide. A
// tile may start at any row, so every stride must keep that alignment. The matrix's height and
// pitch have 24 bits, and it is kept within 2 GB.
bool suits_block_loads(const GroupedProblem& p) {
  constexpr int64_t kUnit = 32, kMostPitch = 1 << 23, kMostElements = 1 << 30;
  const bool ragged_m = p.ragged == GroupedProblem::Ragged::kM;
  auto operand = [&](const GroupedProblem::Operand& o, int64_t width, int64_t pitch,
                     bool along_depth) {
    return reinterpret_cast<uintptr_t>(o.data) % (2 * kUnit) == 0 && width > 0 &&
           width % kUnit == 0 && pitch % kUnit == 0 && pitch >= width && pitch < kMostPitch &&
           (along_depth || p.k < lesser(kMostElements / pitch, 1 << 24)) &&
           (p.batch == 1 || o.batch % kUnit == 0) && (p.groups == 1 || o.group % kUnit == 0);
  };
  return (ragged_m ? operand(p.a, p.k, p.a.row, true) : operand(p.a, p.m, p.a.col, false)) &&
         (ragged_m && p.b.col != 1 ? operand(p.b, p.k, p.b.col, true)
                                   : operand(p.b, p.n, p.b.row, false));
}

}  // namespace

void grouped_gemm(const GroupedProblem& p, const Context& context) {
  require_type(p.dtype, context);
  gpu::dispatch_grouped(p, context, [&](auto type) {
    constexpr bool kBuilt = keel::receipt::has("grouped_xe", kTypeName<decltype(type)>);
    if (!kBuilt || context.path == Path::kPortable || !suits_block_loads(p)) return false;
    lazy::xe->grouped_gemm(p, context);
    return true;
  });
}

void grouped_gemm(const ScaledProblem& p, const Context& context) {
  gpu::dispatch_scaled(p, context);
}

}  // namespace torchkeel::xpu
