// Runs the portable grouped GEMM on any GPU, unless the backend's `tuned` took the call.
#pragma once

#include <keel/receipt.h>

#include "common/grouped/scaled.h"
#include "gpu/runtime.h"

namespace torchkeel::gpu {

template <class T>
void grouped_portable(const GroupedProblem&, const Context&);
template <class T>
void grouped_scaled(const ScaledProblem&, const Context&);
template <class T>
void mark_bad_offsets(const GroupedProblem&, const Context&);

// Tuned tiles for 16-bit types are 128 wide. Below this, most of each would be padding.
inline bool fills_tensor_cores(const GroupedProblem& p) {
  return p.n * (p.ragged == GroupedProblem::Ragged::kM ? p.k : p.m) >= 32 * 32;
}

// `tuned(a value of the element type)` says whether it has launched a kernel.
template <class Tuned>
void dispatch_grouped(const GroupedProblem& p, const Context& context, Tuned&& tuned) {
  with_dtype(p.dtype, [&](auto type) {
    using T = decltype(type);
    const bool launched = (sizeof(T) > 2 || fills_tensor_cores(p)) && tuned(type);
    if constexpr (keel::receipt::has("grouped_gpu", kTypeName<T>)) {
      if (!launched) grouped_portable<T>(p, context);
      mark_bad_offsets<T>(p, context);
    }
  });
}

// With `is_launched`, the backend has already started a tuned kernel.
inline void dispatch_scaled(const ScaledProblem& p, const Context& context,
                            bool is_launched = false) {
  with_dtype(p.dtype, [&](auto type) {
    using T = decltype(type);
    using keel::receipt::has;
    if constexpr (has("grouped_scaled_gpu", kTypeName<T>) && has("grouped_gpu", kTypeName<T>)) {
      if (!is_launched) grouped_scaled<T>(p, context);
      mark_bad_offsets<T>(p, context);
    }
  });
}

}  // namespace torchkeel::gpu
