// Chooses the kernel for a grouped GEMM on CUDA.
#include <keel/receipt.h>

#include "cuda/kernels.h"

namespace torchkeel::gpu {
template <class T>
void grouped_portable(const GroupedProblem&, const Context&);
}

namespace torchkeel::cuda {

template <class T>
void grouped_sm80(const GroupedProblem&, const Context&);
template <class T>
void grouped_sm90(const GroupedProblem&, const Context&);

namespace {

// The tiles for 16-bit types are 128 wide. Below this, most of each would be padding.
bool fills_tensor_cores(const GroupedProblem& p) {
  return p.n * (p.ragged == GroupedProblem::Ragged::kM ? p.k : p.m) >= 32 * 32;
}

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
void dispatch(const GroupedProblem& p, const Context& context) {
  using keel::receipt::has;
  const Path path = sizeof(T) > 2 || fills_tensor_cores(p) ? context.path : Path::kPortable;
  if constexpr (has("grouped_sm90", kTypeName<T>)) {
    if (path >= Path::kSm90 && suits_tma(p)) return grouped_sm90<T>(p, context);
  }
  if constexpr (has("grouped_sm80", kTypeName<T>)) {
    if (path >= Path::kSm80) return grouped_sm80<T>(p, context);
  }
  if constexpr (has("grouped_gpu", kTypeName<T>)) gpu::grouped_portable<T>(p, context);
}

}  // namespace

void grouped_gemm(const GroupedProblem& p, const Context& context) {
  with_dtype(p.dtype, [&](auto type) { dispatch<decltype(type)>(p, context); });
}

}  // namespace torchkeel::cuda
