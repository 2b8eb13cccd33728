// Chooses the kernel for a grouped GEMM on CUDA.
#include "gpu/grouped/dispatch.h"

#include "common/kernels.h"

namespace torchkeel::cuda {

template <class T>
void grouped_sm80(const GroupedProblem&, const Context&);
template <class T>
void grouped_sm90(const GroupedProblem&, const Context&);

namespace {

// The copy engine needs 16-byte alignment, strides above 0, and 32-bit coordinates.
bool suits_tma(const GroupedProblem& p) {
  const bool ragged_m = p.ragged == GroupedProblem::Ragged::kM;
  auto fits = [](int64_t size) { return size > 0 && size < (1 << 30); };
  auto steps = [](int64_t stride) { return stride > 0 && stride % 8 == 0 && stride < 1LL << 38; };
  auto operand = [&](const GroupedProblem::Operand& o, bool has_groups) {
    return reinterpret_cast<uintptr_t>(o.data) % 16 == 0 && steps(o.row == 1 ? o.col : o.row) &&
           (p.batch == 1 || steps(o.batch)) && (!has_groups || p.groups == 1 || steps(o.group));
  };
  return fits(p.m) && fits(p.n) && fits(p.k) && fits(p.groups) && fits(p.batch) &&
         operand(p.a, false) && operand(p.b, ragged_m) && operand(p.c, !ragged_m);
}

template <class T>
bool tuned(const GroupedProblem& p, const Context& context) {
  using keel::receipt::has;
  if constexpr (has("grouped_sm90", kTypeName<T>)) {
    if (context.path >= Path::kSm90 && suits_tma(p)) return grouped_sm90<T>(p, context), true;
  }
  if constexpr (has("grouped_sm80", kTypeName<T>)) {
    if (context.path >= Path::kSm80) return grouped_sm80<T>(p, context), true;
  }
  return false;
}

}  // namespace

void grouped_gemm(const GroupedProblem& p, const Context& context) {
  gpu::dispatch_grouped(p, context, [&](auto type) { return tuned<decltype(type)>(p, context); });
}

void grouped_gemm(const ScaledProblem& p, const Context& context) {
  gpu::dispatch_scaled(p, context);
}

}  // namespace torchkeel::cuda
