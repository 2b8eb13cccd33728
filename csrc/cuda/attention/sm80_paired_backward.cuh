// Backward attention in 16 bits on sm_80 and later, from head size 128 on. See handover.cuh.
//
// mma.sync reads its operands through registers, and shared memory bounds a warp that uses each
// only once. Here a warp keeps its rows of one tensor in registers, and at head size 128 has 32 of
// them. Its eight warps fit in the 99 KB that every such GPU has.
#pragma once

#include "cuda/attention/handover.cuh"
#include "cuda/attention/sm80_products.cuh"
#include "cuda/attention/sm80_stream.cuh"
#include "cuda/attention/visits.cuh"

namespace torchkeel::cuda::sm80 {

template <class T, int kHead>
struct PairedShape {
  static constexpr int kThreads = 256, kTiles = 256 / kHead, kRows = 64 * kTiles;
  // A step has parts, as wide as the scores for which registers are left.
  static constexpr int kStep = 32 * kTiles, kCols = 32 / kTiles, kParts = kStep / kCols;
  using Streamed = Stream<T, kStep, kHead, kThreads / 2>;

  struct Storage {
    char tiles[Streamed::kBytes];
    Handover<kTiles * kCols / 2> handovers[kParts];
    ColumnStatistics statistics[2][kStep / 16];
  };
  static constexpr int kSharedBytes = sizeof(Storage);
};

// Tells the second warps of two pairs that a part's factors are there, or waits for that.
template <Role kRole>
__device__ __forceinline__ void hand_over(int part) {
  const int barrier = 1 + 2 * part + threadIdx.x / 64 % 2;
  if constexpr (kRole == Role::kWeighs) {
    asm volatile("bar.arrive %0, 128;" ::"r"(barrier) : "memory");
  } else {
    asm volatile("bar.sync %0, 128;" ::"r"(barrier) : "memory");
  }
}

template <class T, int kHead, Form kForm, Owns kOwns, Scores kCase>
__device__ __forceinline__ void differentiate_in_pairs(const AttentionLaunch& launch,
                                                       const Work& w) {
  extern __shared__ __align__(128) char dynamic_shared[];
  using Shape = PairedShape<T, kHead>;
  constexpr bool kKeys = kOwns == Owns::kKeys;
  constexpr int kTiles = Shape::kTiles, kCols = Shape::kCols;
  using Rows = BackwardRows<T, kKeys ? Pass::kKeysAndValues : Pass::kQueries, kCase>;
  const AttentionProblem& p = launch.p;
  const bool weighs = __shfl_sync(~0u, threadIdx.x, 0) < 128;
  auto& shared = *reinterpret_cast<typename Shape::Storage*>(dynamic_shared);
  typename Shape::Streamed stream(shared_address(shared.tiles));
  Visits<kOwns, kForm == Form::kPairs> blocks(launch, w, Shape::kStep);
  // The role that has less to do loads for both.
  auto load_step = [&](int stage) TK_INLINE_LAMBDA {
    if (weighs == kKeys || !blocks.more()) return;
    if (kKeys)
      load_statistics<true>(shared.statistics[stage], launch, w, *blocks, Shape::kStep,
                            threadIdx.x % 128);
    stream.fetch(launch, w, !kKeys, *blocks, stage);
  };
  load_step(0);

  auto rows_from = [&](int row) TK_INLINE_LAMBDA {
    row += threadIdx.x / 32 % 4 * 16 * kTiles;
    if constexpr (kKeys) {
      return Rows(launch, Unfolded{}, w, row);
    } else {
      return Rows(launch, launch.tiling, w, row);
    }
  };
  const Rows rows[2] = {rows_from(0), rows_from(16)};
  uint32_t held[kTiles][kHead / 4];
#pragma unroll
  for (int t = 0; t < kTiles; ++t) {
    rows[t].hold(held[t], side_of(launch, kKeys, !weighs), kKeys ? w.s.k : w.s.q, p.width(!weighs));
  }

  float sums[kTiles][kHead / 2] = {};
  for (int stage = 0;; stage ^= 1) {
    // This also tells the first warps that the last step's factors have been taken.
    stream.await();
    if (!blocks.more()) break;
    const Block block = *blocks;
    const bool is_cut = blocks.is_cut();
    blocks.next();
    load_step(stage ^ 1);
    const auto streamed = stream.tiles(stage);
    auto for_each_part = [&](auto f) TK_INLINE_LAMBDA {
#pragma unroll 1
      for (int part = 0; part < Shape::kParts; ++part) {
        const int col = part * kCols;
        float x[kTiles][kCols / 2] = {}, factors[kTiles][kCols / 2];
        f(part, col,
          typename Rows::Step{block.part(col, kCols), shared.statistics[stage] + col / 16}, x,
          factors);
      }
    };
    if (weighs) {
      for_each_part([&](int part, int col, auto step, auto& x, auto& factors) TK_INLINE_LAMBDA {
        multiply(x, held, streamed, col);
#pragma unroll
        for (int t = 0; t < kTiles; ++t) {
          const PairsOf<kForm, T, kOwns, kCols / 2> pairs(p, rows[t], w, step.block, is_cut);
          rows[t].weigh_for_pair(launch, w, step, pairs, x[t], factors[t]);
        }
        shared.handovers[part].put(factors[0]), hand_over<Role::kWeighs>(part);
        if constexpr (kKeys) accumulate(sums, x, streamed + 1, col);
      });
    } else {
      for_each_part([&](int part, int col, auto step, auto& x, auto& factors) TK_INLINE_LAMBDA {
        multiply(x, held, streamed + 1, col);
        hand_over<Role::kDerives>(part), shared.handovers[part].get(factors[0]);
#pragma unroll
        for (int t = 0; t < kTiles; ++t) rows[t].derive(launch, w, step, factors[t], x[t]);
        accumulate(sums, x, streamed, col);
      });
    }
  }
  if (weighs && !kKeys) return;
  Extent extent = kKeys ? w.s.k : w.s.q;
  if (kKeys) extent.item += w.split * p.k_items;  // see key_splits.cuh
  const float factor = weighs ? launch.scoring.boost : launch.scoring.scale;
#pragma unroll
  for (int t = 0; t < kTiles; ++t) {
    rows[t].template store<T>(weighs  ? launch.g.v
                              : kKeys ? launch.g.k
                                      : launch.g.q,
                              extent, {0, p.width(weighs)}, sums[t], {factor, factor});
  }
}

template <class T, int kHead, Form kForm, Owns kOwns>
__global__ void __launch_bounds__(PairedShape<T, kHead>::kThreads)
    paired_backward_kernel(const __grid_constant__ AttentionLaunch launch) {
  const Work w = launch.tiling.work(launch.p, blockIdx.x);
  if (w.rows <= 0) return;
  with_few_scores<T, kHead, kForm>(launch, [&](auto scores) TK_INLINE_LAMBDA {
    differentiate_in_pairs<T, kHead, kForm, kOwns, decltype(scores)::value>(launch, w);
  });
}

}  // namespace torchkeel::cuda::sm80
