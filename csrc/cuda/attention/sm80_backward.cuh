// Backward attention in fp16 and bf16 on sm_80 and later.
//
// A block of four warps owns 64 rows of one side's two tensors (q and the output's gradient, or k
// and v), and the other side's two pass through two stages of cp.async. Scores have the owned side
// as their rows, so they feed the next product straight from registers.
#pragma once

#include "cuda/attention/backward_rows.cuh"
#include "cuda/attention/sm80_tile.cuh"

namespace torchkeel::cuda {
namespace sm80 {

template <int kHead>
struct BackwardShape {
  static constexpr int kThreads = 128, kRows = 64, kStep = kHead <= 128 ? 64 : 16;
  using Own = SharedTile<kRows, kHead>;
  using Streamed = SharedTile<kStep, kHead>;
  static constexpr int kTileBytes = 2 * Own::kBytes + 4 * Streamed::kBytes;
  static constexpr int kSharedBytes = kTileBytes + 2 * kStep * sizeof(Statistics);
};

template <class T, int kHead, class Rows, class Shape = BackwardShape<kHead>>
__device__ __forceinline__ void differentiate(const AttentionLaunch& launch) {
  extern __shared__ __align__(128) char dynamic_shared[];
  constexpr bool kKeys = Rows::kOwnsKeys;
  // With two sets of sums, a warp has registers for the scores of only half a step at a time.
  constexpr int kStep = Shape::kStep, kCols = kKeys && kHead == 128 ? kStep / 2 : kStep;
  const AttentionProblem& p = launch.p;
  const Work w = launch.tiling.work(p, blockIdx.x);
  if (w.rows <= 0) return;
  const typename Shape::Own own{shared_address(dynamic_shared)};
  const typename Shape::Streamed stages{(own + 2).address};
  auto* statistics = reinterpret_cast<Statistics(*)[kStep]>(dynamic_shared + Shape::kTileBytes);

  auto load_pair = [&](auto tiles, bool keys, int r, bool exists, int position, int head) {
    const Extent& extent = keys ? w.s.k : w.s.q;
    tiles.load_row(r, row_at(keys ? p.k : p.q, extent, position, head), exists, p.head_size);
    (tiles + 1).load_row(r, row_at(keys ? p.v : launch.g.out, extent, position, head), exists,
                         p.value_size);
  };
  auto load_step = [&](const Block& block, int stage) {
    const int first = block.first, head = block.head;
    stages.template for_each_row<Shape::kThreads>([&](int r) {
      load_pair(stages + 2 * stage, !kKeys, r, first + r < w.end, first + r, head);
    });
    commit_copies();
    if (const int r = threadIdx.x; kKeys && r < kStep) {
      statistics[stage][r] =
          launch.statistics()[p.lse_index(w.s, lesser(first + r, w.end - 1), head)];
    }
  };
  Blocks<Rows::kOwns> blocks(w, kStep, p.group());
  if (blocks.more()) {
    own.template for_each_row<Shape::kThreads>([&](int r) {
      load_pair(own, kKeys, r, r < w.rows, launch.tiling.position(w.row + r),
                launch.tiling.head(w, w.row + r));
    });
    load_step(*blocks, 0);
  }

  const int row = threadIdx.x / 32 * 16;
  const Rows rows(launch, launch.tiling, w, row);
  float sums[1][kHead / 2] = {}, value_sums[1][kHead / 2] = {};
  for (int stage = 0; blocks.more(); stage ^= 1) {
    wait_copies<0>();
    __syncthreads();
    const Block block = *blocks;
    blocks.next();
    if (blocks.more()) load_step(*blocks, stage ^ 1);
    const auto streamed = stages + 2 * stage;
#pragma unroll 1
    for (int col = 0; col < kStep; col += kCols) {
      const typename Rows::Step step{block.part(col, kCols), statistics[stage] + col};
      float x[1][kCols / 2], grads[1][kCols / 2];
      multiply<T>(x, own, row, streamed, col);
      if constexpr (Rows::kScores) multiply<T>(grads, own + 1, row, streamed + 1, col);
      rows.begin(launch, w, step, x[0]);
      rows.finish(launch, w, step, x[0], grads[0]);
      if constexpr (Rows::kValues) accumulate<T>(value_sums, x, streamed + 1, col);
      if constexpr (Rows::kScores) accumulate<T>(sums, grads, streamed, col);
    }
  }
  rows.template write<T>(launch, w, sums[0], value_sums[0]);
}

template <class T, int kHead, Pass kPass>
__global__ void __launch_bounds__(BackwardShape<kHead>::kThreads)
    backward_kernel(const __grid_constant__ AttentionLaunch launch) {
  with_plainness(launch, [&](auto plain) TK_INLINE_LAMBDA {
    differentiate<T, kHead, BackwardRows<kPass, decltype(plain)::value>>(launch);
  });
}

}  // namespace sm80

template <class T, int kHead>
void attention_backward_sm80(const AttentionProblem& p, const AttentionGradients& g,
                             const Context& context) {
  using Shape = sm80::BackwardShape<kHead>;
  for_each_pass<kHead>([&](auto pass) {
    constexpr Pass kPass = decltype(pass)::value;
    const Tiling tiling = kPass == Pass::kQueries
                              ? Tiling(p, Owns::kQueries, Shape::kRows, p.group())
                              : Tiling(p, Owns::kKeys, Shape::kRows, 1);
    sm80::launch(sm80::backward_kernel<T, kHead, kPass>, Shape::kThreads, Shape::kSharedBytes,
                 {p, Scoring<float>(p.scores), tiling, {}, g}, context);
  });
}

}  // namespace torchkeel::cuda
