// Forward attention in fp16 and bf16 on sm_80 and later, and decoding on all of them.
//
// A block owns a tile of queries, in which the heads that share a KV head lie side by side, and
// keys and values pass through two stages of cp.async. Each row is looked up on its own, so any
// page size works. Shapes stay within 99 KB of shared memory, the most that sm_86, sm_89 and sm_120
// allow.
//
// Decoding is bound by memory. Its tile has only 16 rows, so the warps share out each stage's keys
// instead, and blocks share out the sequence's.
#pragma once

#include "cuda/attention/sm80_tile.cuh"
#include "gpu/attention/rows.h"
#include "gpu/early_launch.cuh"

namespace torchkeel::cuda {
namespace sm80 {

template <int kHead, Family kFamily>
struct ForwardShape {
  static constexpr bool kDecodes = kFamily == Family::kDecode;
  static constexpr int kStep = kHead <= 128 ? 64 : 32, kWarps = kDecodes ? kStep / 16 : 4;
  // A warp has kTiles of 16 rows, by kCols. With two, each fragment of a key is used twice.
  static constexpr int kTiles = !kDecodes && kHead <= 128 ? 2 : 1, kCols = kDecodes ? 16 : kStep;
  static constexpr int kRows = kDecodes ? 16 : 16 * kTiles * kWarps, kThreads = 32 * kWarps;
  using Own = SharedTile<kRows, kHead>;
  using Streamed = SharedTile<kStep, kHead>;
  static constexpr int kSharedBytes = Own::kBytes + 4 * Streamed::kBytes;
};

// Adds the other warps' results to those of warp 0, which has the same rows in the same lanes.
template <int kWarps, int kCount>
__device__ __forceinline__ void merge_warps(ForwardRows& rows, float (&sums)[kCount],
                                            char* memory) {
  auto* shared = reinterpret_cast<float (*)[kCount + 4][32]>(memory);
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  __syncthreads();
  if (warp > 0) {
#pragma unroll
    for (int e = 0; e < kCount; ++e) shared[warp][e][lane] = sums[e];
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      shared[warp][kCount + r][lane] = rows.softmax[r].peak;
      shared[warp][kCount + 2 + r][lane] = rows.softmax[r].sum;
    }
  }
  __syncthreads();
#pragma unroll 1
  for (int other = 1; other < kWarps && warp == 0; ++other) {
    float share[2];
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const float peak = shared[other][kCount + r][lane];
      rows.correction[r] = rows.softmax[r].raise(peak);
      share[r] = FastMath::exp2(peak - rows.softmax[r].base());
      rows.softmax[r].sum += share[r] * shared[other][kCount + 2 + r][lane];
    }
    rows.correct(sums);
#pragma unroll
    for (int e = 0; e < kCount; ++e) sums[e] += share[row_of(e)] * shared[other][e][lane];
  }
}

template <class T, int kHead, Family kFamily, class Shape = ForwardShape<kHead, kFamily>>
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
      (stages + stage + 1).load_row(r, p.v.at(slot.item, slot.row, w.head), exists, p.head_size);
    });
    commit_copies();
  };
  if (w.begin < w.end) {
    queries.template for_each_row<Shape::kThreads>([&](int r) {
      const char* from = row_at(p.q, w.s.q, tiling.position(w.row + r), tiling.head(w, w.row + r));
      queries.load_row(r, from, r < w.rows, p.head_size);
    });
    load_step(w.begin, 0);
  }

  const int warp = threadIdx.x / 32;
  const int row = Shape::kDecodes ? 0 : 16 * kTiles * warp, col = Shape::kDecodes ? 16 * warp : 0;
  ForwardRows rows[2] = {{tiling, w, row}, {tiling, w, row + 16}};
  float sums[kTiles][kHead / 2] = {};
  for (int first = w.begin, stage = 0; first < w.end; first += Shape::kStep, stage ^= 2) {
    wait_copies<0>();
    __syncthreads();
    if (first + Shape::kStep < w.end) load_step(first + Shape::kStep, stage ^ 2);
    float x[kTiles][Shape::kCols / 2];
    multiply<T>(x, queries, row, stages + stage, col);
#pragma unroll
    for (int t = 0; t < kTiles; ++t) {
      rows[t].weigh(launch, w, first + col, x[t]);
      rows[t].correct(sums[t]);
    }
    accumulate<T>(sums, x, stages + stage + 1, col);
  }

  if constexpr (Shape::kDecodes) {
    gpu::admit_successor();
    merge_warps<Shape::kWarps>(rows[0], sums[0], dynamic_shared);
    if (warp > 0) return;
  }
#pragma unroll
  for (int t = 0; t < kTiles; ++t) rows[t].template finish<T, Shape::kDecodes>(launch, w, sums[t]);
}

}  // namespace sm80

template <Family kFamily, class T, int kHead>
void attention_sm80(const AttentionProblem& p, const Context& context) {
  using Shape = sm80::ForwardShape<kHead, kFamily>;
  int splits = 1;
  if constexpr (Shape::kDecodes) {
    const int resident = lesser(4, context.shared_bytes / (Shape::kSharedBytes + 1024));
    splits = choose_splits(p, Tiling(p, Owns::kQueries, Shape::kRows, p.group()).count(),
                           resident * context.multiprocessors, 2 * Shape::kStep);
  }
  const AttentionLaunch launch{
      p, Scoring<float>(p),
      Tiling(p, Owns::kQueries, Shape::kRows, p.group(), splits, Shape::kStep),
      gpu::allocate_partials<float>(p, splits, context)};
  sm80::launch(sm80::forward_kernel<T, kHead, kFamily>, Shape::kThreads, Shape::kSharedBytes,
               launch, context);
  if constexpr (Shape::kDecodes) {
    if (splits > 1) gpu::merge_splits(p, launch.partials, splits, context);
  }
}

}  // namespace torchkeel::cuda
