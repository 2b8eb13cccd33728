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

// Waits for the other role to get as far, and uses the barriers 12 to 15. The two are in different
// code, where they may not wait at the same barrier. One can leave before the other has begun to
// wait, so successive meetings must differ in `parity`.
template <Role kRole>
__device__ __forceinline__ void meet(int parity) {
  signal_group(12 + 2 * parity + int(kRole)), await_group(13 + 2 * parity - int(kRole));
}

template <class T, int kHead, Form kForm, Owns kOwns, Role kRole, Scores kCase>
__device__ __forceinline__ void take_role(const AttentionLaunch& launch, const Work& w) {
  extern __shared__ __align__(128) char dynamic_shared[];
  using Shape = PairedShape<T, kHead>;
  constexpr bool kKeys = kOwns == Owns::kKeys, kWeighs = kRole == Role::kWeighs,
                 kSums = kKeys || !kWeighs;
  constexpr int kTiles = Shape::kTiles, kCols = Shape::kCols, kTensor = kWeighs ? 0 : 1;
  using Rows = BackwardRows<T,
                            !kKeys    ? Pass::kQueries
                            : kWeighs ? Pass::kValues
                                      : Pass::kKeys,
                            kCase>;
  static_assert(kKeys ? Shape::kParts < 12 : Shape::kParts == 1);
  const AttentionProblem& p = launch.p;
  auto& shared = *reinterpret_cast<typename Shape::Storage*>(dynamic_shared);
  typename Shape::Streamed stream(shared_address(shared.tiles));
  auto load_step = [&](const Block& block, int stage) TK_INLINE_LAMBDA {
    // The role that has less to do loads for both.
    if (kKeys == kWeighs) return;
    if (kKeys)
      load_statistics<true>(shared.statistics[stage], launch, w, block, Shape::kStep,
                            threadIdx.x % 128);
    stream.fetch(launch, w, !kKeys, block, stage);
  };
  Visits<kOwns, kForm == Form::kPairs> blocks(launch, w, Shape::kStep);
  if (blocks.more()) load_step(*blocks, 0);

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
    rows[t].hold(held[t], side_of(launch, kKeys, kTensor), kKeys ? w.s.k : w.s.q, p.width(kTensor));
  }

  float sums[kTiles][kHead / 2] = {};
  for (int stage = 0; blocks.more(); stage ^= 1) {
    // This also tells the first warps that the last step's factors have been taken.
    wait_copies<0>(), meet<kRole>(kKeys ? stage : 0);
    const Block block = *blocks;
    const bool is_cut = blocks.is_cut();
    blocks.next();
    if (blocks.more()) load_step(*blocks, stage ^ 1);
    const auto streamed = stream.tiles(stage);
#pragma unroll 1
    for (int part = 0; part < Shape::kParts; ++part) {
      const int col = part * kCols;
      const typename Rows::Step step{block.part(col, kCols), shared.statistics[stage] + col / 16};
      float x[kTiles][kCols / 2] = {};
      multiply(x, held, streamed + kTensor, col);
      float factors[kTiles][kCols / 2];
      if constexpr (kWeighs) {
#pragma unroll
        for (int t = 0; t < kTiles; ++t) {
          const PairsOf<kForm, T, kOwns, kCols / 2> pairs(p, rows[t], w, step.block, is_cut);
          rows[t].weigh_for_pair(launch, w, step, pairs, x[t], factors[t]);
        }
        shared.handovers[part].put(factors[0]);
        // With no sums to add to, it loses nothing by waiting.
        kKeys ? signal_group(1 + part) : meet<kRole>(1);
      } else {
        kKeys ? await_group(1 + part) : meet<kRole>(1);
        shared.handovers[part].get(factors[0]);
#pragma unroll
        for (int t = 0; t < kTiles; ++t) rows[t].derive(launch, w, step, factors[t], x[t]);
      }
      if constexpr (kSums) accumulate(sums, x, streamed + (1 - kTensor), col);
    }
  }
#pragma unroll
  for (int t = 0; t < kTiles && kSums; ++t) rows[t].write(launch, w, sums[t], sums[t]);
}

template <class T, int kHead, Form kForm, Owns kOwns>
__global__ void __launch_bounds__(PairedShape<T, kHead>::kThreads)
    paired_backward_kernel(const __grid_constant__ AttentionLaunch launch) {
  const Work w = launch.tiling.work(launch.p, blockIdx.x);
  if (w.rows <= 0) return;
  with_few_scores<T, kHead, kForm>(launch, [&](auto scores) TK_INLINE_LAMBDA {
    constexpr Scores kCase = decltype(scores)::value;
    __shfl_sync(~0u, threadIdx.x, 0) < 128
        ? take_role<T, kHead, kForm, kOwns, Role::kWeighs, kCase>(launch, w)
        : take_role<T, kHead, kForm, kOwns, Role::kDerives, kCase>(launch, w);
  });
}

}  // namespace torchkeel::cuda::sm80
