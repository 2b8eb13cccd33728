// Grouped GEMM with FP8 on both sides, on sm_90a. Both lie along the depth, and the result is bf16.
//
// The pipeline takes two numbers for one, so a slice is as deep as a block of scales. The tensor
// cores sum one slice of 128 columns at a time, which is then scaled and added in float32.
#pragma once

#include "common/grouped/scaled.h"
#include "cuda/grouped/sm90_pipeline.cuh"

namespace torchkeel::cuda {
namespace sm90 {

static_assert(2 * kDepth == 1 << kScaleBlockShift);

// The scales of a thread's two rows, and of each 128 columns unless each column has its own.
template <int kCols>
struct SliceScales {
  float of_rows[2], of_blocks[kCols / 128];

  __device__ __forceinline__ SliceScales(const ScaledProblem& p, const Tile& tile, int warp,
                                         int slice) {
    const Encoding &a = p.of_a, &b = p.of_b;
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const int row =
          tile.row + lesser(16 * warp + int(threadIdx.x % 32 / 4) + 8 * r, tile.rows - 1);
      of_rows[r] = __ldg(a.scales + a.rows.at(row) + slice * a.cols.stride);
    }
#pragma unroll
    for (int j = 0; j < kCols / 128; ++j) {
      const int col = lesser(tile.col + 128 * j, p.n - 1);
      of_blocks[j] =
          b.cols.is_steady()
              ? __ldg(b.scales + tile.group * b.group + b.cols.at(col) + slice * b.rows.stride)
              : 1;
    }
  }
};

template <class T, bool kPaired, int kCols>
__device__ __forceinline__ void consume_fp8(const CUtensorMap& c, const ScaledProblem& p,
                                            GroupedStorage<kCols>& shared, int warp) {
  using Operand = SharedOperand<true, 64>;
  constexpr Layout kLayout = Layout::kAlongAlong;
  RingPosition<GroupedStorage<kCols>::kStages> at;
  while (true) {
    shared.ring.wait_filled(at);
    const Tile tile = read_for_warp(shared.tiles[at.stage]);
    if (tile.rows == 0) break;
    if (passes_over<bf16, kLayout, kPaired>(c, tile, p.n, shared, warp, at)) continue;
    const int slices = ceil_div(tile.terms, kDepth);
    float totals[kCols / 2] = {};
    for (int slice = 0; slice < slices; ++slice, at.advance()) {
      const SliceScales<kCols> scales(p, tile, warp, slice);
      shared.ring.wait_filled(at);
      const auto& stage = shared.stages[at.stage];
#pragma unroll
      for (int j = 0; j < kCols / 128; ++j) {
        WarpgroupSums<T, 128> sums;
        begin_batch();
        sums.template multiply<kDepth>(Operand(stage.a + warp / 4 * kSquareBytes),
                                       Operand(stage.b + 2 * j * kSquareBytes), false);
        end_batch();
        await_batches<0>();
        sums.fence();
        if (j == kCols / 128 - 1) release<kPaired>(shared, at);
#pragma unroll
        for (int e = 0; e < 64; ++e)
          totals[64 * j + e] += sums.at[e] * (scales.of_rows[e / 2 % 2] * scales.of_blocks[j]);
      }
    }
    if (!p.of_b.cols.is_steady()) {
      const float* const scales = p.of_b.scales + tile.group * p.of_b.group;
#pragma unroll
      for (int e = 0; e < kCols / 2; ++e) {
        const int col = tile.col + e / 4 * 8 + threadIdx.x % 4 * 2 + e % 2;
        totals[e] *= __ldg(scales + lesser(col, int(p.n) - 1) * p.of_b.cols.stride);
      }
    }
    write_tile<bf16, kLayout>(c, tile, p.n, shared, warp,
                              [&](int i) TK_INLINE_LAMBDA { return totals[i]; });
  }
  cute::tma_store_wait<0>();
}

template <class T, int kCols, bool kPaired>
__global__ void __launch_bounds__(kThreads, 1)
    fp8_kernel(const __grid_constant__ GroupedMaps maps, const __grid_constant__ ScaledProblem p,
               unsigned long long* counter) {
  run_grouped<Layout::kAlongAlong, kCols, kPaired>(
      maps, p, counter, [&](auto& shared, int warp) TK_INLINE_LAMBDA {
        consume_fp8<T, kPaired>(maps.c, p, shared, warp);
      });
}

}  // namespace sm90

// The problem's depth and strides count pairs of numbers.
template <class T>
void grouped_fp8_sm90(const ScaledProblem& p, const Context& context) {
  using namespace sm90;
  with_tile<Layout::kAlongAlong>(p, context, [&](auto cols, auto paired) {
    constexpr int kCols = decltype(cols)::value;
    constexpr bool kPaired = decltype(paired)::value;
    start_grouped<Layout::kAlongAlong, kCols, kPaired>(fp8_kernel<T, kCols, kPaired>, p, context);
  });
}

}  // namespace torchkeel::cuda
