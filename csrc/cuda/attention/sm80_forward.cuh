// Forward attention in fp16 and bf16 on sm_80 and later.
//
// A block owns a tile of queries, in which the heads that share a KV head lie side by side, and
// keys and values pass through two stages of cp.async. Each row is looked up on its own, so any
// page size works. Shapes stay within 99 KB of shared memory, the most that sm_86, sm_89 and sm_120
// allow.
#pragma once

#include "cuda/attention/forward_rows.cuh"
#include "cuda/attention/sm80_tile.cuh"

namespace torchkeel::cuda {
namespace sm80 {

template <int kHead>
struct ForwardShape {
  static constexpr int kStep = kHead <= 128 ? 64 : 32, kThreads = 128;
  // A warp has kTiles of 16 rows. With two, each fragment of a key is used twice.
  static constexpr int kTiles = kHead <= 128 ? 2 : 1, kRows = 64 * kTiles;
  using Own = SharedTile<kRows, kHead>;
  using Streamed = SharedTile<kStep, kHead>;
  static constexpr int kSharedBytes = Own::kBytes + 4 * Streamed::kBytes;
};

template <class T, int kHead, Family kFamily, class Shape = ForwardShape<kHead>>
__global__ void __launch_bounds__(Shape::kThreads)
    forward_kernel(const __grid_constant__ AttentionLaunch launch) {
  extern __shared__ __align__(128) char dynamic_shared[];
  constexpr int kTiles = Shape::kTiles;
  const AttentionProblem& p = launch.p;
  const Tiling& tiling = launch.tiling;
  const Work w = tiling.work(p, blockIdx.x);
  if (w.rows <= 0) return;
  const typename Shape::Own queries{shared_address(dynamic_shared)};
  const typename Shape::Streamed stages{(queries + 1).address};

  auto load_step = [&](int first, int stage) {
    stages.template for_each_row<Shape::kThreads>([&](int r) {
      const Slot slot = p.slot<kFamily>(w.s, lesser(first + r, w.end - 1));
      const bool exists = first + r < w.end;
      (stages + stage).load_row(r, p.k.at(slot.item, slot.row, w.head), exists, p.head_size);
      (stages + stage + 1).load_row(r, p.v.at(slot.item, slot.row, w.head), exists, p.value_size);
    });
    commit_copies();
  };
  Blocks blocks(w, Shape::kStep);
  if (blocks.more()) {
    queries.template for_each_row<Shape::kThreads>([&](int r) {
      const char* from = row_at(p.q, w.s.q, tiling.position(w.row + r), tiling.head(w, w.row + r));
      queries.load_row(r, from, r < w.rows, p.head_size);
    });
    load_step(blocks->first, 0);
  }

  const int row = threadIdx.x / 32 * 16 * kTiles;
  ForwardRows rows[2] = {{tiling, w, row}, {tiling, w, row + 16}};
  float sums[kTiles][kHead / 2] = {};
  for (int stage = 0; blocks.more(); blocks.next(), stage ^= 2) {
    wait_copies<0>();
    __syncthreads();
    if (blocks.first_after(1) < w.end) load_step(blocks.first_after(1), stage ^ 2);
    float x[kTiles][Shape::kStep / 2];
    multiply<T>(x, queries, row, stages + stage, 0);
#pragma unroll
    for (int t = 0; t < kTiles; ++t) {
      rows[t].weigh(launch, w, *blocks, x[t]);
      rows[t].correct(sums[t]);
    }
    accumulate<T>(sums, x, stages + stage + 1, 0);
  }

#pragma unroll
  for (int t = 0; t < kTiles; ++t) rows[t].template finish<T>(launch, w, sums[t]);
}

}  // namespace sm80

template <Family kFamily, class T, int kHead>
void attention_sm80(const AttentionProblem& p, const Context& context) {
  using Shape = sm80::ForwardShape<kHead>;
  sm80::launch(sm80::forward_kernel<T, kHead, kFamily>, Shape::kThreads, Shape::kSharedBytes,
               {p, Scoring<float>(p.scores), Tiling(p, Owns::kQueries, Shape::kRows, p.group())},
               context);
}

}  // namespace torchkeel::cuda
