// Chooses the kernel for a grouped GEMM on CUDA.
#include "gpu/grouped/dispatch.h"

#include "common/kernels.h"
#include "cuda/grouped/thin_ranges.h"

namespace torchkeel::cuda {

template <class T>
void grouped_sm80(const GroupedProblem&, const Context&);
template <class T>
void grouped_sm90(const GroupedProblem&, const Context&);
template <class T>
void thin_gradients_sm80(const GroupedProblem& of_x, const GroupedProblem& of_w, const Context&);
template <class W>
void grouped_scaled_sm80(const ScaledProblem&, const Context&);
template <class T>
void grouped_fp8_sm90(const ScaledProblem&, const Context&);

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

// Rows are aligned to 16 bytes, and no scale changes within a slice of the depth.
bool suits_scaled(const ScaledProblem& p) {
  auto is_aligned = [](const GroupedProblem::Operand& o, int size) {
    return (reinterpret_cast<uintptr_t>(o.data) | (o.group | (o.row == 1 ? o.col : o.row)) * size) %
                   16 ==
               0 &&
           (o.row == 1) != (o.col == 1);
  };
  const bool has_types =
      p.of_a.bytes == ByteType::kNone
          ? size_of(p.dtype) == 2 && p.of_a.dtype == p.dtype
          : p.of_a.bytes == p.of_b.bytes && p.dtype == DType::kBf16 && p.of_a.cols.is_steady();
  return has_types && p.of_b.rows.is_steady() && p.k < 1 << 30 && p.n % 2 == 0 &&
         p.c.row % 2 == 0 && p.a.col == 1 && is_aligned(p.a, p.of_a.element_size()) &&
         is_aligned(p.b, 1);
}

// For a problem that suits_scaled.
bool in_fp8(ScaledProblem p, const Context& context) {
  if constexpr (keel::receipt::has("grouped_fp8_sm90")) {
    const ByteType type = p.of_a.bytes;
    if (context.path < Path::kSm90 || (type != ByteType::kE4m3 && type != ByteType::kE5m2) ||
        p.b.row != 1 || p.k % 2 != 0) {
      return false;
    }
    // Where weights merely stream, or the call is short, sums keep all their bits at no cost.
    if (p.m < 16 * p.groups || 1.0 * p.m * p.n * p.k < 1e8) return false;
    p.k /= 2, p.a.row /= 2, p.b.col /= 2, p.b.group /= 2;
    if (!suits_tma(p)) return false;
    type == ByteType::kE4m3 ? grouped_fp8_sm90<e4m3>(p, context)
                            : grouped_fp8_sm90<e5m2>(p, context);
    return true;
  }
  return false;
}

bool tuned(const ScaledProblem& p, const Context& context) {
  if constexpr (keel::receipt::has("grouped_scaled_sm80")) {
    if (context.path < Path::kSm80 || !suits_scaled(p)) return false;
    if (in_fp8(p, context)) return true;
    with_byte_type(p.of_b.bytes,
                   [&](auto stored) { grouped_scaled_sm80<decltype(stored)>(p, context); });
    return true;
  }
  return false;
}

// Every row is made of aligned pieces of 16 bytes, and the two products would be bound by memory.
bool suits_thin(const GroupedProblem& of_x, const GroupedProblem& of_w) {
  const int size = size_of(of_x.dtype);
  auto has_pieces = [&](const GroupedProblem::Operand& o) {
    const uintptr_t steps = (o.group | o.batch | o.row | of_x.n | of_x.k) * size;
    return o.col == 1 && o.row * size <= UINT32_MAX &&
           (reinterpret_cast<uintptr_t>(o.data) | steps) % 16 == 0;
  };
  return thin::Patches::fit(of_x) && of_x.n * of_x.k * size <= 128 * (of_x.n + of_x.k) &&
         has_pieces(of_x.a) && has_pieces(of_x.b) && has_pieces(of_w.b) &&
         of_x.c.row * size <= UINT32_MAX && of_x.groups <= INT32_MAX;
}

}  // namespace

void grouped_gemm(const GroupedProblem& p, const Context& context) {
  gpu::dispatch_grouped(p, context, [&](auto type) { return tuned<decltype(type)>(p, context); });
}

void grouped_gemm(const ScaledProblem& p, const Context& context) {
  gpu::dispatch_scaled(p, context, tuned(p, context));
}

bool grouped_gradients(const GroupedProblem& of_x, const GroupedProblem& of_w,
                       const Context& context) {
  bool is_launched = false;
  with_dtype(of_x.dtype, [&](auto type) {
    using T = decltype(type);
    using keel::receipt::has;
    if constexpr (has("grouped_thin_gradients_sm80", kTypeName<T>) &&
                  has("grouped_gpu", kTypeName<T>)) {
      if (context.path < Path::kSm80 || !suits_thin(of_x, of_w)) return;
      thin_gradients_sm80<T>(of_x, of_w, context), is_launched = true;
      gpu::mark_bad_offsets<T>(of_x, context), gpu::mark_bad_offsets<T>(of_w, context);
    }
  });
  return is_launched;
}

}  // namespace torchkeel::cuda
