// The two matrix products that portable GPU attention is made of, for any type and head size.
//
// A block is 16 by 16 threads. It owns 16 * kRows rows, and streams the other side kStep at a time.
// Thread (x, y) has rows y + 16 i, and columns x + 16 j of both scores and sums. Operands pass
// through shared memory kChunk columns at a time, so its size doesn't depend on the head size.
#pragma once

#include "gpu/attention/rows.h"
#include "gpu/attention/scores.cuh"

namespace torchkeel::gpu::portable {

constexpr int kThreads = 256, kStep = 64, kCols = kStep / 16, kChunk = 32;

// Copies columns from `col` on of `count` rows. A null row, and a column past the end, give zeros.
template <class Real>
__device__ __noinline__ void stage(Real (*to)[kChunk + 1], const char* const* rows, int count,
                                   int col, DType dtype, int width,
                                   ByteType bytes = ByteType::kNone) {
  const int d = threadIdx.x % kChunk;
  auto copy = [&](auto load) TK_INLINE_LAMBDA {
#pragma unroll 4
    for (int r = threadIdx.x / kChunk; r < count; r += kThreads / kChunk) {
      to[r][d] = rows[r] && col + d < width ? load(rows[r]) : 0;
    }
  };
  if (std::is_same_v<Real, float> && bytes != ByteType::kNone) {
    copy([&](const char* row) TK_INLINE_LAMBDA { return stored_value(bytes, row[col + d]); });
  } else {
    copy([&](const char* row) TK_INLINE_LAMBDA { return load_as<Real>(dtype, row, col + d); });
  }
}

// A running sum that carries its rounding error into the next addition, at the cost of a register.
struct CarriedSum {
  float value, lost;

  __device__ __forceinline__ void operator+=(float term) {
    const float before = value;
    term += lost, value += term, lost = term - (value - before);
    if (!(fabs(lost) < kInfinity<float>)) lost = 0;  // an infinite sum stays one
  }

  __device__ __forceinline__ void operator*=(float factor) { value *= factor, lost *= factor; }
  __device__ __forceinline__ explicit operator float() const { return value; }
};

template <class Real_, int kRows_, int kHead>
struct Tile {
  using Real = Real_;
  static constexpr int kRows = kRows_, kOwn = 16 * kRows;
  using Scores = Real[kRows][kCols];
  template <class Sum = Real>
  using Sums = Sum[kRows][kHead / 16];

  // The rows of up to two tensors on each side. Set them between two barriers.
  const char* own_rows[2][kOwn];
  const char* streamed_rows[2][kStep];
  Real own[kOwn][kChunk + 1], streamed[kStep][kChunk + 1], weights[kOwn][kStep + 1];

  __device__ static int row(int i) { return threadIdx.x / 16 + 16 * i; }
  __device__ static int col(int j) { return threadIdx.x % 16 + 16 * j; }

  // scores = own rows of tensor `which`, times the streamed rows of the same.
  __device__ __forceinline__ void multiply(const AttentionProblem& p, int which, Scores& scores) {
    for (auto& line : scores) {
      for (Real& score : line) score = 0;
    }
    for (int first = 0; first < p.width(which); first += kChunk) {
      __syncthreads();
      stage(own, own_rows[which], kOwn, first, p.dtype, p.width(which));
      stage(streamed, streamed_rows[which], kStep, first, p.dtype, p.width(which), p.bytes);
      __syncthreads();
#pragma unroll 4
      for (int d = 0; d < kChunk; ++d) {
#pragma unroll
        for (int i = 0; i < kRows; ++i) {
#pragma unroll
          for (int j = 0; j < kCols; ++j) scores[i][j] += own[row(i)][d] * streamed[col(j)][d];
        }
      }
    }
  }

  // Puts all threads' scores in `weights`.
  __device__ __forceinline__ void share(const Scores& scores) {
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
#pragma unroll
      for (int j = 0; j < kCols; ++j) weights[row(i)][col(j)] = scores[i][j];
    }
    __syncthreads();
  }

  // sums += scores, times the streamed rows of tensor `which`. Ends with a barrier. A step is
  // summed apart, since the error of a running sum grows with the number of its terms.
  template <class Sum>
  __device__ __forceinline__ void accumulate(const AttentionProblem& p, int which,
                                             const Scores& scores, Sum (&sums)[kRows][kHead / 16]) {
    share(scores);
    TK_UNROLL_LONG
    for (int c = 0; c < kHead / kChunk; ++c) {
      if (c * kChunk >= p.width(which)) break;
      stage(streamed, streamed_rows[which], kStep, c * kChunk, p.dtype, p.width(which), p.bytes);
      __syncthreads();
      Real step[kRows][2] = {};
#pragma unroll 4
      for (int t = 0; t < kStep; ++t) {
#pragma unroll
        for (int i = 0; i < kRows; ++i) {
          step[i][0] += weights[row(i)][t] * streamed[t][col(0)];
          step[i][1] += weights[row(i)][t] * streamed[t][col(1)];
        }
      }
#pragma unroll
      for (int i = 0; i < kRows; ++i)
        sums[i][2 * c] += step[i][0], sums[i][2 * c + 1] += step[i][1];
      __syncthreads();
    }
  }

  // Writes this thread's share of one row of sums.
  template <class Sum>
  __device__ __forceinline__ static void store(DType dtype, char* to, int width,
                                               const Sum (&sums)[kHead / 16], Real factor) {
    TK_UNROLL_LONG
    for (int j = 0; j < kHead / 16; ++j) {
      if (col(j) < width) store_as(dtype, to, col(j), Real(sums[j]) * factor);
    }
  }
};

// Calls `f` with a null pointer to the tile for this problem. Sums take up to 36 registers of Real.
template <bool kFewRows, class F>
void with_tile(const AttentionProblem& p, F&& f) {
  if (p.dtype == DType::kFp64) return f(static_cast<Tile<double, 1, kMostHeadSize>*>(nullptr));
  if constexpr (!kFewRows) {
    if (p.widest() <= 128) return f(static_cast<Tile<float, 4, 128>*>(nullptr));
  }
  f(static_cast<Tile<float, 1, kMostHeadSize>*>(nullptr));
}

}  // namespace torchkeel::gpu::portable
