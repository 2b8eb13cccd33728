// Grouped GEMM on the tensor cores of sm_80 and later, at any alignment.
//
// A block takes one tile. In fp16 and bf16, each warp has 64 by 64 of 128 by 128 or 256, in slices
// 32 or 64 deep: at most 96 KB of shared memory, which fits every GPU from sm_80 on. In fp64 four
// warps have 64 by 64, or 64 by 16 for the thin products of force fields, in slices 16 deep.
#pragma once

#include "cuda/grouped/sm80_pipeline.cuh"
#include "cuda/grouped/widths.h"

namespace torchkeel::cuda {
namespace sm80 {

// Where both operands lie along the depth, a deep slice takes whole lines of L2, which pays in wide
// tiles. All others gain more from four shallow stages than from two deep ones.
template <Layout kLayout, int kCols>
constexpr int kHalfDepth = kLayout == Layout::kAlongAlong && kCols == 256 ? 64 : 32;

template <class T, Layout kLayout, int kCols>
using HalfPipeline = Pipeline<T, kLayout, kTileRows, kCols, kHalfDepth<kLayout, kCols>, 8, kCols>;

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

// Four neighbouring lanes hold a 4 by 4 matrix, a row each, and transpose it.
__device__ __forceinline__ void transpose_in_fours(uint32_t (&row)[4]) {
#pragma unroll
  for (int bit = 1; bit < 4; bit *= 2) {
    const bool is_upper = threadIdx.x & bit;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (i & bit) continue;
      const uint32_t got = gpu::exchange(is_upper ? row[i] : row[i + bit], bit);
      row[i] = is_upper ? got : row[i], row[i + bit] = is_upper ? row[i + bit] : got;
    }
  }
}

// Writes a warp's 64 by 64 of C. No products hide these stores, so where C's alignment allows, the
// lanes trade their pairs until each has 16 adjacent bytes.
template <class T>
__device__ __forceinline__ void store_square(const Gemm& g, int row, int col,
                                             const float (&sums)[4][8][4], bool once) {
  const int quarter = threadIdx.x % 4;
  row += threadIdx.x % 32 / 4;
  auto pair = [&](int i, int j) TK_INLINE_LAMBDA {
    return pack_pair<T>(sums[i / 2][j][i % 2 * 2], sums[i / 2][j][i % 2 * 2 + 1]);
  };
  if ((g.n | g.c.row) % 8 == 0 && gpu::is_aligned_for<uint4>(g.c.data)) {
    col += 8 * quarter;
    T* to = static_cast<T*>(g.c.data) + row * g.c.row + col;
#pragma unroll
    for (int i = 0; i < 8; ++i, to += 8 * g.c.row) {
#pragma unroll
      for (int j = 0; j < 8; j += 4) {
        uint32_t four[] = {pair(i, j), pair(i, j + 1), pair(i, j + 2), pair(i, j + 3)};
        transpose_in_fours(four);
        if (row + 8 * i < int(g.m) && col + 8 * j < int(g.n))
          gpu::store_pack(to + 8 * j, uint4{four[0], four[1], four[2], four[3]}, once);
      }
    }
    return;
  }
#pragma unroll
  for (int e = 0; e < 64; ++e) {
    const int i = e / 8, j = e % 8;
    const uint32_t two = pair(i, j);
    store_pair<T>(g, row + 8 * i, col + 8 * j + 2 * quarter,
                  {{{uint16_t(two)}, {uint16_t(two >> 16)}}});
  }
}

template <class T, Layout kLayout, int kCols>
__global__ void __launch_bounds__(kCols, 256 / kCols)
    half_kernel(const GroupedProblem p, const typename HalfPipeline<T, kLayout, kCols>::Grid grid) {
  using P = HalfPipeline<T, kLayout, kCols>;
  Gemm g;
  if (!grid.template find<T, kLayout>(p, g)) return;
  // The warps of a multiprocessor's quarter have the same columns.
  const int row = threadIdx.x / (kCols / 2) * 64, col = threadIdx.x % (kCols / 2) / 32 * 64;
  const bool has_work = row < g.m && col < g.n;

  float sums[4][8][4] = {};
  // Parts of a slice, 16 terms each, take turns in these.
  constexpr int kParts = kHalfDepth<kLayout, kCols> / 16;
  uint32_t left[2][4][4], right[2][4][4];
  auto read = [&](int part, uint32_t a, uint32_t b) TK_INLINE_LAMBDA {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      read_square<typename P::A, true>(left[part % 2][i], P::A::at(a, row, 0), 16 * i, 16 * part);
      read_square<typename P::B, false>(right[part % 2][i], P::B::at(b, col, 0), 16 * i, 16 * part);
    }
  };
  auto multiply = [&](int part) TK_INLINE_LAMBDA {
#pragma unroll
    for (int e = 0; e < 32; ++e) {
      const int i = e / 8, j = e % 8;
      const uint32_t* two = right[part % 2][j / 2] + j % 2 * 2;
      mma<T>(sums[i][j], left[part % 2][i], two[0], two[1]);
    }
  };
  P::run(
      g, sums, has_work, [&](uint32_t a, uint32_t b) TK_INLINE_LAMBDA { read(0, a, b); },
      [&](uint32_t a, uint32_t b) TK_INLINE_LAMBDA {
#pragma unroll
        for (int part = 1; part < kParts; ++part) read(part, a, b), multiply(part - 1);
      },
      [&]() TK_INLINE_LAMBDA { multiply(kParts - 1); });
  if (has_work) store_square<T>(g, row, col, sums, grid.overflows_cache);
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
