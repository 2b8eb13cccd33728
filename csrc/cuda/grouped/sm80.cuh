// Grouped GEMM on the tensor cores of sm_80 and later, at any alignment.
//
// A block takes one tile. In fp16 and bf16, each warp has 64 by 64 of 128 by 128 or 256, in slices
// 32 deep: at most 96 KB of shared memory, which fits every GPU from sm_80 on. In fp64 four warps
// have 64 by 64, or 64 by 16 for the thin products of force fields, in slices 16 deep.
#pragma once

#include "cuda/grouped/sm80_pipeline.cuh"
#include "cuda/grouped/widths.h"

namespace torchkeel::cuda {
namespace sm80 {

template <class T, Layout kLayout, int kCols>
using HalfPipeline = Pipeline<T, kLayout, kTileRows, kCols, 32, 8, kCols>;

template <Layout kLayout, int kCols>
using DoublePipeline = Pipeline<double, kLayout, 64, kCols, 16, 1, 128>;

// 16 lines by 16 terms, as mma's A operand or as two of its B operands.
template <class Side, bool kIsLeft>
__device__ __forceinline__ void read_square(uint32_t (&to)[4], uint32_t slice, int line, int term) {
  const int lane = threadIdx.x % 32;
  int own_line = (kIsLeft ? lane / 8 % 2 : lane / 16) * 8;
  int own_term = (kIsLeft ? lane / 16 : lane / 8 % 2) * 8;
  (Side::kAlongDepth ? own_line : own_term) += lane % 8;
  load_matrices<!Side::kAlongDepth>(to, Side::at(slice, line, term, own_line, own_term));
}

__device__ __forceinline__ double read_double(uint32_t address) {
  return *static_cast<const double*>(__cvta_shared_to_generic(address));
}

template <class T, Layout kLayout, int kCols>
__global__ void __launch_bounds__(kCols, 256 / kCols)
    half_kernel(const GroupedProblem p, const typename HalfPipeline<T, kLayout, kCols>::Grid grid) {
  using P = HalfPipeline<T, kLayout, kCols>;
  Gemm g;
  if (!grid.template find<T, kLayout>(p, g)) return;
  // The warps of a multiprocessor's quarter have the same columns.
  const int lane = threadIdx.x % 32, row = threadIdx.x / (kCols / 2) * 64,
            col = threadIdx.x % (kCols / 2) / 32 * 64;
  const bool has_work = row < g.m && col < g.n;

  float sums[4][8][4] = {};
  uint32_t left[2][4][4], right[2][4][4];  // for each half of a slice
  auto read = [&](int half, uint32_t a, uint32_t b) TK_INLINE_LAMBDA {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      read_square<typename P::A, true>(left[half][i], P::A::at(a, row, 0), 16 * i, 16 * half);
      read_square<typename P::B, false>(right[half][i], P::B::at(b, col, 0), 16 * i, 16 * half);
    }
  };
  auto multiply = [&](int half) TK_INLINE_LAMBDA {
#pragma unroll
    for (int e = 0; e < 32; ++e) {
      const int i = e / 8, j = e % 8;
      mma<T>(sums[i][j], left[half][i], right[half][j / 2][j % 2 * 2],
             right[half][j / 2][j % 2 * 2 + 1]);
    }
  };
  P::run(
      g, sums, has_work, [&](uint32_t a, uint32_t b) TK_INLINE_LAMBDA { read(0, a, b); },
      [&](uint32_t a, uint32_t b) TK_INLINE_LAMBDA { read(1, a, b), multiply(0); },
      [&]() TK_INLINE_LAMBDA { multiply(1); });

#pragma unroll
  for (int e = 0; e < 64; ++e) {
    const int i = e / 8, j = e % 8;
    const float* two = sums[i / 2][j] + i % 2 * 2;
    const uint32_t pair = pack_pair<T>(two[0], two[1]);
    store_pair<T>(g, row + 8 * i + lane / 4, col + 8 * j + lane % 4 * 2,
                  {{{uint16_t(pair)}, {uint16_t(pair >> 16)}}});
  }
}

// Each warp takes 16 rows and all the columns, as squares of 8 by 8.
template <Layout kLayout, int kCols>
__global__ void __launch_bounds__(128, 5)
    double_kernel(const GroupedProblem p,
                  const typename DoublePipeline<kLayout, kCols>::Grid grid) {
  using P = DoublePipeline<kLayout, kCols>;
  Gemm g;
  if (!grid.template find<double, kLayout>(p, g)) return;
  const int line = threadIdx.x % 32 / 4, quarter = threadIdx.x % 4, row = threadIdx.x / 32 * 16;
  const bool has_work = row < g.m;

  gpu::Pack<double, 2> sums[2][kCols / 8] = {};
  auto multiply = [&](uint32_t a, uint32_t b) {
#pragma unroll
    for (int term = 0; term < 16; term += 4) {
      const double left[] = {read_double(P::A::at(a, row + line, term + quarter)),
                             read_double(P::A::at(a, row + 8 + line, term + quarter))};
#pragma unroll
      for (int j = 0; j < kCols / 8; ++j) {
        const double right = read_double(P::B::at(b, 8 * j + line, term + quarter));
#pragma unroll
        for (int i = 0; i < 2; ++i) {
          asm("mma.sync.aligned.m8n8k4.row.col.f64.f64.f64.f64 {%0, %1}, {%2}, {%3}, {%0, %1};"
              : "+d"(sums[i][j].at[0]), "+d"(sums[i][j].at[1])
              : "d"(left[i]), "d"(right));
        }
      }
    }
  };
  P::run(g, sums, has_work, [](uint32_t, uint32_t) {}, multiply, [] {});

#pragma unroll
  for (int e = 0; e < kCols / 4; ++e) {
    const int i = e / (kCols / 8), j = e % (kCols / 8);
    store_pair(g, row + 8 * i + line, 8 * j + 2 * quarter, sums[i][j], grid.overflows_cache);
  }
}

}  // namespace sm80

template <class T>
void grouped_sm80(const GroupedProblem& p, const Context& context) {
  using namespace sm80;
  gpu::with_layout(p, [&](auto layout) {
    constexpr Layout kLayout = decltype(layout)::value;
    if constexpr (sizeof(T) == 2) {
      gains_by_wide_tiles(p, context)
          ? HalfPipeline<T, kLayout, 256>::launch(half_kernel<T, kLayout, 256>, p, context)
          : HalfPipeline<T, kLayout, 128>::launch(half_kernel<T, kLayout, 128>, p, context);
    } else if (p.n > 32) {
      DoublePipeline<kLayout, 64>::launch(double_kernel<kLayout, 64>, p, context);
    } else {
      DoublePipeline<kLayout, 16>::launch(double_kernel<kLayout, 16>, p, context);
    }
  });
}

}  // namespace torchkeel::cuda
