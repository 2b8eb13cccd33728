// Backward attention at any head size on sm_80 and later, with a pass for each gradient.
#pragma once

#include "cuda/attention/backward_rows.cuh"
#include "cuda/attention/key_splits.cuh"
#include "cuda/attention/sm80_chunks.cuh"

namespace torchkeel::cuda {
namespace sm80::wide {

template <class T, Pass kPass>
__global__ void __launch_bounds__(kThreads, 1)
    backward_kernel(const __grid_constant__ AttentionLaunch launch) {
  extern __shared__ __align__(128) char dynamic_shared[];
  using Rows = BackwardRows<T, kPass>;
  auto& shared = *reinterpret_cast<Storage*>(dynamic_shared);
  const AttentionProblem& p = launch.p;
  const Work w = launch.tiling.work(p, blockIdx.x / slices_of(p.width(Rows::kValues)));
  if (w.rows <= 0) return;
  const Range columns = own_slice(p.width(Rows::kValues));
  Chunks<T, Rows::kOwns, 1 + Rows::kScores, Rows::kValues> chunks(launch, w, columns, shared);
  const Rows rows(launch, launch.tiling, w, chunks.row());
  float sums[1][kSlice / 2] = {};
  typename Runs<T, kSlice / 2, kStep>::Totals totals;
  Runs<T, kSlice / 2, kStep> runs(totals);
  for (Visits<Rows::kOwns, true> blocks(launch, w, kStep); blocks.more(); blocks.next()) {
    if (Rows::kOwnsKeys) load_statistics(shared.statistics, launch, w, *blocks, kStep);
    float x[1][kStep / 2] = {}, grads[1][kStep / 2] = {};
    chunks.multiply(0, x);
    if constexpr (Rows::kScores) chunks.multiply(1, grads);
    BlockPairs<T, Rows::kOwns, kStep / 2> pairs(p, rows, w, *blocks, blocks.is_cut());
    rows.finish(launch, w, {*blocks, shared.statistics}, pairs, x[0], grads[0]);
    chunks.accumulate(sums, Rows::kValues ? x : grads);
    runs.follow(sums[0]);
  }
  runs.finish(sums[0]);
  rows.write(launch, w, sums[0], sums[0], columns);
}

}  // namespace sm80::wide

template <class T>
void attention_wide_backward_sm80(const AttentionProblem& p, const AttentionGradients& g,
                                  const Context& context) {
  using namespace sm80::wide;
  const KeySplits<T> splits(p, g, kRows, 0, context);
  for_each_pass<Pass::kQueries, Pass::kKeys, Pass::kValues>([&](auto pass) {
    constexpr Pass kPass = decltype(pass)::value;
    const AttentionLaunch launch = splits.launch(kOwnsIn<kPass>, kRows, p.group(), kStep);
    const int64_t slices = slices_of(p.width(kPass == Pass::kValues));
    launch_blocks(backward_kernel<T, kPass>, launch.tiling.count() * slices, kThreads,
                  sizeof(Storage), context, launch);
  });
  splits.add(context);
}

}  // namespace torchkeel::cuda
