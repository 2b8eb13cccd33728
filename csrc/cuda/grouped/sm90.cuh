// Grouped GEMM in fp16 and bf16 on sm_90a.
#pragma once

#include "cuda/grouped/sm90_pipeline.cuh"
#include "gpu/grouped/long_sums.cuh"

namespace torchkeel::cuda {
namespace sm90 {

template <class T, Layout kLayout, bool kPaired, int kCols>
__device__ __forceinline__ void consume(const CUtensorMap& c, int cols,
                                        GroupedStorage<kCols>& shared, int warp) {
  using A = SharedOperand<kLayout != Layout::kAcrossAcross, 64>;
  using B = SharedOperand<kLayout == Layout::kAlongAlong, 64>;
  RingPosition<GroupedStorage<kCols>::kStages> at;
  // Only wgmma writes these: were they ever set by hand, ptxas would serialise the wgmmas.
  WarpgroupSums<T, kCols> sums;
  constexpr int kRun = gpu::kMatrixRun;
  gpu::RunTotals<float, WarpgroupSums<T, kCols>::kCount> totals;
  while (true) {
    shared.ring.wait_filled(at);
    const Tile tile = read_for_warp(shared.tiles[at.stage]);
    if (tile.rows == 0) break;
    auto write = [&](auto sum)
                     TK_INLINE_LAMBDA { write_tile<T, kLayout>(c, tile, cols, shared, warp, sum); };
    if (passes_over<T, kLayout, kPaired>(c, tile, cols, shared, warp, at)) continue;
    for (int done = 0;; done += kRun) {
      const int terms = lesser(tile.terms - done, int{kRun});
      auto previous = at;
      sums.fence();
      for (int term = 0; term < terms; term += kDepth, previous = at, at.advance()) {
        shared.ring.wait_filled(at);
        const auto& stage = shared.stages[at.stage];
        begin_batch();
        sums.template multiply<kDepth>(A(stage.a + warp / 4 * kSquareBytes), B(stage.b), term > 0);
        end_batch();
        await_batches<1>();
        if (term > 0) release<kPaired>(shared, previous);
      }
      await_batches<0>();
      sums.fence();
      release<kPaired>(shared, previous);
      if (done + terms == tile.terms) break;
      totals.add(sums.at, done == 0);
    }
    if (tile.terms <= kRun) {
      write([&](int i) TK_INLINE_LAMBDA { return sums.at[i]; });
    } else {
      write([&](int i) TK_INLINE_LAMBDA { return sums.at[i] + totals[i]; });
    }
  }
  cute::tma_store_wait<0>();
}

template <class T, Layout kLayout, int kCols, bool kPaired>
__global__ void __launch_bounds__(kThreads, 1)
    grouped_kernel(const __grid_constant__ GroupedMaps maps,
                   const __grid_constant__ GroupedProblem p, unsigned long long* counter) {
  run_grouped<kLayout, kCols, kPaired>(maps, p, counter,
                                       [&](auto& shared, int warp) TK_INLINE_LAMBDA {
                                         consume<T, kLayout, kPaired>(maps.c, p.n, shared, warp);
                                       });
}

}  // namespace sm90

template <class T>
void grouped_sm90(const GroupedProblem& p, const Context& context) {
  using namespace sm90;
  gpu::with_layout(p, [&](auto layout) {
    constexpr Layout kLayout = decltype(layout)::value;
    with_tile<kLayout>(p, context, [&](auto cols, auto paired) {
      constexpr int kCols = decltype(cols)::value;
      constexpr bool kPaired = decltype(paired)::value;
      start_grouped<kLayout, kCols, kPaired>(grouped_kernel<T, kLayout, kCols, kPaired>, p,
                                             context);
    });
  });
}

}  // namespace torchkeel::cuda
