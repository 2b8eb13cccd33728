// The products of attention on mma.sync, over tiles in shared memory.
#pragma once

#include "cuda/attention/sm80_tile.cuh"
#include "cuda/operands.cuh"

namespace torchkeel::cuda::sm80 {

// Calls `load(n, registers)` and later `use(n, registers)` for each n. Where registers are scarce,
// ptxas would start each load only once the last is used.
template <int kLoads, class Load, class Use>
__device__ __forceinline__ void read_ahead(Load load, Use use) {
  constexpr int kAhead = 2;
  uint32_t loaded[kAhead + 1][4];
#pragma unroll
  for (int n = 0; n < kLoads + kAhead; ++n) {
    if (n < kLoads) load(n, loaded[n % (kAhead + 1)]);
    if (n >= kAhead) use(n - kAhead, loaded[(n - kAhead) % (kAhead + 1)]);
  }
}

// Two products side by side, whose B operands one load has read.
template <class T>
__device__ __forceinline__ void mma_pair(float* c, const uint32_t* a, const uint32_t (&b)[4]) {
  mma<T>(c, a, b[0], b[1]), mma<T>(c + 4, a, b[2], b[3]);
}

// x[t] += rows from a_row + 16 t on of `a`, times the 2 kCount rows from b_row on of `b`.
template <Owns kOwns, class T, int kTiles, int kCount, int kARows, int kBRows, int kWidth>
__device__ __forceinline__ void multiply(float (&x)[kTiles][kCount],
                                         SharedTile<T, kARows, kWidth> a, int a_row,
                                         SharedTile<T, kBRows, kWidth> b, int b_row) {
  constexpr int kEach = kTiles + kCount / 8;
  uint32_t left[kTiles][4];
  read_ahead<kWidth / 16 * kEach>(
      [&](int n, uint32_t (&to)[4]) TK_INLINE_LAMBDA {
        const int i = n % kEach, piece = n / kEach * 2;
        i < kTiles ? a.load_left(to, a_row + 16 * i, piece)
                   : b.load_right(to, b_row + 16 * (i - kTiles), piece);
      },
      [&](int n, const uint32_t (&loaded)[4]) TK_INLINE_LAMBDA {
        const int i = n % kEach;
#pragma unroll
        for (int t = 0; t < kTiles; ++t) {
          if (i == t) memcpy(left[t], loaded, sizeof(loaded));
          if (i >= kTiles) mma_pair<T>(x[t] + 8 * (i - kTiles), left[t], loaded);
        }
      });
}

template <Owns kOwns, int kTiles, int kCount, int kARows, int kBRows, int kWidth>
__device__ __forceinline__ void multiply(float (&x)[kTiles][kCount],
                                         SharedTile<float, kARows, kWidth> a, int a_row,
                                         SharedTile<float, kBRows, kWidth> b, int b_row) {
  constexpr int kAtOnce = kTiles == 1 && kCount >= 16 ? 4 : 2;
  // The code would outgrow the instruction cache.
#pragma unroll(kTiles* kCount > 16 ? 1 : 2)
  for (int piece = 0; piece < kWidth / 4; piece += 4) {
    Operand<16> left[kTiles];
    Operand<8> right[kAtOnce];
    uint32_t loaded[4];
#pragma unroll
    for (int i = 0; i < 2 * kTiles; ++i) {
      a.load_left(loaded, a_row + i / 2 * 16, piece + i % 2 * 2);
#pragma unroll
      for (int j = 0; j < 4; ++j) left[i / 2].set(i % 2 * 4 + j, loaded[j]);
    }
#pragma unroll
    for (int e = 0; e < kCount; e += 4 * kAtOnce) {
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        b.load_right(loaded, b_row + 2 * e + i / 2 * 16, piece + i % 2 * 2);
#pragma unroll
        for (int j = 0; j < 4; ++j) right[i / 2 * 2 + j / 2].set(i % 2 * 2 + j % 2, loaded[j]);
      }
      add_products<kOwns == Owns::kKeys>(x, e, left, right);
    }
  }
}

// The same in 16 bits, for rows that registers hold.
template <class T, int kTiles, int kCount, int kBRows, int kWidth>
__device__ __forceinline__ void multiply(float (&x)[kTiles][kCount],
                                         const uint32_t (&held)[kTiles][kWidth / 4],
                                         SharedTile<T, kBRows, kWidth> b, int b_row) {
  constexpr int kAcross = kCount / 8;
  read_ahead<kWidth / 16 * kAcross>(
      [&](int n, uint32_t (&to)[4])
          TK_INLINE_LAMBDA { b.load_right(to, b_row + n % kAcross * 16, n / kAcross * 2); },
      [&](int n, const uint32_t (&right)[4]) TK_INLINE_LAMBDA {
#pragma unroll
        for (int t = 0; t < kTiles; ++t)
          mma_pair<T>(x[t] + n % kAcross * 8, held[t] + n / kAcross * 4, right);
      });
}

// sums[t] from `first` on += x[t], times the 2 kCount rows from b_row on of `b`.
template <class T, int kTiles, int kSums, int kCount, int kBRows, int kWidth>
__device__ __forceinline__ void accumulate(float (&sums)[kTiles][kSums],
                                           const float (&x)[kTiles][kCount],
                                           SharedTile<T, kBRows, kWidth> b, int b_row,
                                           int first = 0) {
  constexpr int kAcross = kWidth / 16;
  uint32_t left[kTiles][4];
  read_ahead<kCount / 8 * kAcross>(
      [&](int n, uint32_t (&to)[4])
          TK_INLINE_LAMBDA { b.load_terms(to, b_row + n / kAcross * 16, n % kAcross * 2); },
      [&](int n, const uint32_t (&right)[4]) TK_INLINE_LAMBDA {
#pragma unroll
        for (int t = 0; t < kTiles; ++t) {
          if (n % kAcross == 0)
            pack<T>(left[t], reinterpret_cast<const float (&)[8]>(x[t][n / kAcross * 8]));
          mma_pair<T>(sums[t] + first + n % kAcross * 8, left[t], right);
        }
      });
}

// No load transposes float32, so there a thread reads four adjacent columns for four products.
// Element 4 j + i of each 16 sums then has column 4 (2 (lane % 4) + i % 2) + j of 32. And TF32's
// terms t and t + 4 are the rows 2 t and 2 t + 1, since those are the weights that the thread has.
template <int kTiles, int kSums, int kCount, int kBRows, int kWidth>
__device__ __forceinline__ void accumulate(float (&sums)[kTiles][kSums],
                                           const float (&x)[kTiles][kCount],
                                           SharedTile<float, kBRows, kWidth> b, int b_row,
                                           int first = 0) {
#pragma unroll
  for (int i = 0; i < kCount; i += 8) {
    Operand<16> left[kTiles];
#pragma unroll
    for (int t = 0; t < kTiles; ++t) {
#pragma unroll
      for (int j = 0; j < 8; ++j)
        left[t].set(j, __float_as_uint(x[t][i + j / 4 * 4 + j % 2 * 2 + j / 2 % 2]));
    }
#pragma unroll
    for (int e = 0; e < kWidth / 2; e += 16) {
      Operand<8> right[4];
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        const int row = b_row + 2 * i + j / 2 * 8 + first_col() + j % 2;
        const uint4 four = load_piece(b.at(row, e / 2 + threadIdx.x % 32 / 4));
        right[0].set(j, four.x), right[1].set(j, four.y), right[2].set(j, four.z),
            right[3].set(j, four.w);
      }
      add_products(sums, first + e, left, right);
    }
  }
}

}  // namespace torchkeel::cuda::sm80
