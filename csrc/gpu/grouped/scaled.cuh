// Grouped GEMM with operands of 8 bits, on any GPU, with plain multiply-adds.
//
// A block is 16 by 16 threads, and takes one tile. Thread (x, y) has the rows y + 16 i and the
// columns x + 16 j. Slices are widened and scaled on their way into shared memory.
#pragma once

#include "common/grouped/scaled.h"
#include "gpu/grouped/long_sums.cuh"
#include "gpu/grouped/tiles.cuh"

namespace torchkeel::gpu {
namespace scaled {

constexpr int kThreads = 256, kLines = 64, kDepth = 32, kEach = kLines / 16;
using Grid = TileGrid<kLines, kLines, 1>;
using Slice = float[kLines][kDepth + 1];

// What lies past `lines` by `depth` of the matrix gives zeros.
__device__ __forceinline__ void stage(Slice& to, const ScaledMatrix& m, int lines, int depth) {
  const Encoding& e = m.encoding;
#pragma unroll 1
  for (int at = threadIdx.x; at < kLines * kDepth; at += kThreads) {
    const int i = m.col == 1 ? at / kDepth : at % kLines,
              k = m.col == 1 ? at % kDepth : at / kLines;
    to[i][k] = i >= lines || k >= depth     ? 0
               : e.bytes == ByteType::kNone ? load_as<float>(e.dtype, m.at(i, k), 0)
                                            : stored_value(e.bytes, *m.at(i, k)) * *m.scale(i, k);
  }
}

template <class T>
__global__ void __launch_bounds__(kThreads) kernel(const ScaledProblem p, const Grid grid) {
  TK_SHARED(a, Slice);
  TK_SHARED(b, Slice);
  ScaledGemm g;
  if (!grid.find<T, Layout::kAlongAlong>(p, g)) return;
  const int x = threadIdx.x % 16, y = threadIdx.x / 16;
  float sums[kEach * kEach] = {};
  int64_t done = 0;
  sum_in_runs<kExactRun, kEach * kEach>(sums, g.k, [&](int terms) TK_INLINE_LAMBDA {
    for (; terms > 0; terms -= kDepth, done += kDepth) {
      stage(a, g.a.from(0, done), g.m, terms);
      stage(b, g.b.from(done, 0).transposed(), g.n, terms);
      __syncthreads();
#pragma unroll 4
      for (int k = 0; k < kDepth; ++k) {
#pragma unroll
        for (int e = 0; e < kEach * kEach; ++e) {
          sums[e] += a[y + e / kEach * 16][k] * b[x + e % kEach * 16][k];
        }
      }
      __syncthreads();
    }
  });
#pragma unroll
  for (int e = 0; e < kEach * kEach; ++e) {
    const int i = y + e / kEach * 16, j = x + e % kEach * 16;
    if (i < g.m && j < g.n) static_cast<T*>(g.c.data)[i * g.c.row + j] = narrow<T>(sums[e]);
  }
}

}  // namespace scaled

template <class T>
void grouped_scaled(const ScaledProblem& p, const Context& context) {
  scaled::Grid::launch(TK_KERNEL(scaled::kernel<T>), p, scaled::kThreads, 0, context);
}

}  // namespace torchkeel::gpu
