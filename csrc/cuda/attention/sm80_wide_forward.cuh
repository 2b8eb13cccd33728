// Forward attention at any head size on sm_80 and later.
#pragma once

#include "cuda/attention/forward_rows.cuh"
#include "cuda/attention/sm80_chunks.cuh"

namespace torchkeel::cuda {
namespace sm80::wide {

template <class T>
__global__ void __launch_bounds__(kThreads, 1)
    forward_kernel(const __grid_constant__ AttentionLaunch launch) {
  extern __shared__ __align__(128) char dynamic_shared[];
  const AttentionProblem& p = launch.p;
  const Work w = launch.split_work(blockIdx.x / slices_of(p.value_size));
  if (w.rows <= 0) return;
  const Range columns = own_slice(p.value_size);
  Chunks<T, Owns::kQueries, 1, 1> chunks(launch, w, columns,
                                         *reinterpret_cast<Storage*>(dynamic_shared));
  ForwardRows<T> rows(launch.tiling, w, chunks.row());
  float sums[1][kSlice / 2] = {};
  typename Runs<T, kSlice / 2, kStep>::Totals totals;
  Runs<T, kSlice / 2, kStep> runs(totals);
  for (Visits<Owns::kQueries, true> blocks(launch, w, kStep); blocks.more(); blocks.next()) {
    float x[1][kStep / 2] = {};
    chunks.multiply(0, x);
    rows.weigh(launch, w, *blocks,
               BlockPairs<T, Owns::kQueries, kStep / 2>(p, rows, w, *blocks, blocks.is_cut()),
               x[0]);
    rows.correct(sums[0]);
    chunks.accumulate(sums, x);
    runs.follow(sums[0], rows.corrections());
  }
  runs.finish(sums[0]);
  rows.template finish<true>(launch, w, columns, sums[0]);
}

}  // namespace sm80::wide

template <class T>
Served attention_wide_sm80(const AttentionProblem& p, const Context& context) {
  using namespace sm80::wide;
  const int slices = slices_of(p.value_size);
  const Splits splits(p, {kRows, p.group(), kStep, ceil_div(context.multiprocessors, slices), 128},
                      wanted_splits(p), context);
  launch_blocks(forward_kernel<T>, int64_t{splits.works} * slices, kThreads, sizeof(Storage),
                context, AttentionLaunch(p, splits));
  return splits.merge(p, context);
}

}  // namespace torchkeel::cuda
