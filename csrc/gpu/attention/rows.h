// The small kernels around attention, which every path of a GPU shares.
#pragma once

#include "common/attention/append.h"
#include "common/attention/tiling.h"
#include "gpu/runtime.h"

namespace torchkeel::gpu {

template <class Real>
Partials<Real> allocate_partials(const AttentionProblem& p, int splits, const Context& context) {
  if (splits == 1) return {};
  const int64_t rows = splits * p.lse_count();
  Real* out = context.allocator.get<Real>(rows * (p.head_size + 1));
  return {out, out + rows * p.head_size};
}

// Writes the output and log-sum-exp from those of the splits.
template <class Real>
void merge_splits(const AttentionProblem&, Partials<Real>, int splits, const Context&);

template <class Real>
const RowStatistics<Real>* row_statistics(const AttentionProblem&, const AttentionGradients&,
                                          const Context&);

template <class Real>
void append_to_cache(const AttentionProblem&, const AppendProblem&, const Context&);

}  // namespace torchkeel::gpu
