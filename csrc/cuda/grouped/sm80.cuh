// Grouped GEMM on the tensor cores of sm_80 and later, at any alignment.
//
// A block of four warps takes one tile. In fp16 and bf16 that is 128 by 128, in slices 32 deep:
// 60 KB of shared memory, which fits every GPU from sm_80 on. In fp64 it is 64 by 64, or 64 by 16
// for the thin products of force fields, in slices 16 deep.
#pragma once

#include "cuda/grouped/sm80_pipeline.cuh"

namespace torchkeel::cuda {
namespace sm80 {

template <class T, Layout kLayout>
using HalfPipeline = Pipeline<T, kLayout, 128, 128, 32, 8>;

template <Layout kLayout, int kCols>
using DoublePipeline = Pipeline<double, kLayout, 64, kCols, 16, 1>;

// 16 lines by 16 terms, in the order of mma's A operand. As B, lines 0 to 7 are registers 0 and 2.
template <class Side, class T>
__device__ __forceinline__ void read_square(uint32_t (&to)[4], const T* slice, int line, int term) {
  const int lane = threadIdx.x % 32;
  line += lane / 8 % 2 * 8, term += lane / 16 * 8;
  (Side::kAlongDepth ? line : term) += lane % 8;
  load_matrices<!Side::kAlongDepth>(to, shared_address(Side::at(slice, line, term)));
}

template <class T, Layout kLayout>
__global__ void __launch_bounds__(kThreads, 2)
    half_kernel(const GroupedProblem p, const typename HalfPipeline<T, kLayout>::Grid grid) {
  using P = HalfPipeline<T, kLayout>;
  Gemm g;
  if (!grid.template find<T, kLayout>(p, g)) return;
  const int lane = threadIdx.x % 32, row = threadIdx.x / 64 * 64, col = threadIdx.x / 32 % 2 * 64;
  const bool has_work = row < g.m && col < g.n;

  float sums[4][8][4] = {};
  P::run(g, sums, [&](const T* a, const T* b) {
    if (!has_work) return;
#pragma unroll
    for (int term = 0; term < 32; term += 16) {
      uint32_t left[4][4], right[4][4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        read_square<typename P::A>(left[i], a, row + 16 * i, term);
        read_square<typename P::B>(right[i], b, col + 16 * i, term);
      }
#pragma unroll
      for (int e = 0; e < 32; ++e) {
        const int i = e / 8, j = e % 8;
        mma<T>(sums[i][j], left[i], right[j / 2][j % 2], right[j / 2][j % 2 + 2]);
      }
    }
  });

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
__global__ void __launch_bounds__(kThreads, 5)
    double_kernel(const GroupedProblem p,
                  const typename DoublePipeline<kLayout, kCols>::Grid grid) {
  using P = DoublePipeline<kLayout, kCols>;
  Gemm g;
  if (!grid.template find<double, kLayout>(p, g)) return;
  const int line = threadIdx.x % 32 / 4, quarter = threadIdx.x % 4, row = threadIdx.x / 32 * 16;
  const bool has_work = row < g.m;

  gpu::Pack<double, 2> sums[2][kCols / 8] = {};
  P::run(g, sums, [&](const double* a, const double* b) {
    if (!has_work) return;
#pragma unroll
    for (int term = 0; term < 16; term += 4) {
      const double left[] = {*P::A::at(a, row + line, term + quarter),
                             *P::A::at(a, row + 8 + line, term + quarter)};
#pragma unroll
      for (int j = 0; j < kCols / 8; ++j) {
        const double right = *P::B::at(b, 8 * j + line, term + quarter);
#pragma unroll
        for (int i = 0; i < 2; ++i) {
          asm("mma.sync.aligned.m8n8k4.row.col.f64.f64.f64.f64 {%0, %1}, {%2}, {%3}, {%0, %1};"
              : "+d"(sums[i][j].at[0]), "+d"(sums[i][j].at[1])
              : "d"(left[i]), "d"(right));
        }
      }
    }
  });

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
      HalfPipeline<T, kLayout>::launch(half_kernel<T, kLayout>, p, context);
    } else if (p.n > 32) {
      DoublePipeline<kLayout, 64>::launch(double_kernel<kLayout, 64>, p, context);
    } else {
      DoublePipeline<kLayout, 16>::launch(double_kernel<kLayout, 16>, p, context);
    }
  });
}

}  // namespace torchkeel::cuda
