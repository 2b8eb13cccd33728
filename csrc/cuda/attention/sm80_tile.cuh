// Loads and matrix products of attention on mma.sync, over tiles in shared memory of kRows by
// kHead.
#pragma once

#include "cuda/attention/fragments.cuh"
#include "cuda/context.h"

namespace torchkeel::cuda::sm80 {

template <int kRows, int kHead>
struct SharedTile {
  static constexpr int kBytes = kRows * kHead * 2;

  uint32_t address;

  // Of the eight elements number `piece` in a row.
  __device__ __forceinline__ uint32_t at(int row, int piece) const {
    return address + piece / 8 * kRows * kChunkBytesPerRow + swizzled(row, piece % 8);
  }

  __device__ __forceinline__ SharedTile operator+(int tiles) const {
    return {address + tiles * kBytes};
  }

  // Starts this thread's share of copying a row. Zeros stand in for a row that doesn't exist, and
  // for columns past its width.
  template <class... Policy>
  __device__ __forceinline__ void load_row(int row, const char* from, bool exists, int width,
                                           Policy... policy) const {
#pragma unroll
    for (int chunk = 0; chunk < kHead / 64; ++chunk) {
      const int piece = 8 * chunk + threadIdx.x % 8;
      copy_async(at(row, piece), from + 16 * piece, exists && 8 * piece < width ? 16 : 0,
                 policy...);
    }
  }

  // Calls `f` with each row that this thread has a share in loading.
  template <int kThreads, class F>
  __device__ __forceinline__ static void for_each_row(F f) {
#pragma unroll
    for (int first = 0; first < kRows; first += kThreads / 8) f(first + int(threadIdx.x / 8));
  }
};

// x[t] = rows from a_row + 16 t on of `a`, times the 2 kCount rows from b_row on of `b`.
template <class T, int kTiles, int kCount, int kARows, int kBRows, int kHead>
__device__ __forceinline__ void multiply(float (&x)[kTiles][kCount], SharedTile<kARows, kHead> a,
                                         int a_row, SharedTile<kBRows, kHead> b, int b_row) {
  const int lane = threadIdx.x % 32;
#pragma unroll
  for (int i = 0; i < kTiles * kCount; ++i) x[i / kCount][i % kCount] = 0;
#pragma unroll
  for (int piece = 0; piece < kHead / 8; piece += 2) {
    uint32_t left[kTiles][4], right[4];
#pragma unroll
    for (int t = 0; t < kTiles; ++t) {
      load_matrices<false>(left[t], a.at(a_row + 16 * t + lane % 16, piece + lane / 16));
    }
#pragma unroll
    for (int e = 0; e < kCount; e += 8) {
      load_matrices<false>(right,
                           b.at(b_row + 2 * e + lane / 16 * 8 + lane % 8, piece + lane / 8 % 2));
#pragma unroll
      for (int t = 0; t < kTiles; ++t) {
        mma<T>(x[t] + e, left[t], right[0], right[1]);
        mma<T>(x[t] + e + 4, left[t], right[2], right[3]);
      }
    }
  }
}

// sums[t] += x[t], times the 2 kCount rows from b_row on of `b`.
template <class T, int kTiles, int kCount, int kBRows, int kHead>
__device__ __forceinline__ void accumulate(float (&sums)[kTiles][kHead / 2],
                                           const float (&x)[kTiles][kCount],
                                           SharedTile<kBRows, kHead> b, int b_row) {
  const int lane = threadIdx.x % 32;
  uint32_t left[kTiles][kCount / 2], right[4];
#pragma unroll
  for (int t = 0; t < kTiles; ++t) pack<T>(left[t], x[t]);
#pragma unroll
  for (int i = 0; i < kCount / 2; i += 4) {
#pragma unroll
    for (int e = 0; e < kHead / 2; e += 8) {
      load_matrices<true>(right, b.at(b_row + 4 * i + lane % 16, e / 4 + lane / 16));
#pragma unroll
      for (int t = 0; t < kTiles; ++t) {
        mma<T>(sums[t] + e, left[t] + i, right[0], right[1]);
        mma<T>(sums[t] + e + 4, left[t] + i, right[2], right[3]);
      }
    }
  }
}

inline void launch(void (*kernel)(AttentionLaunch), int threads, int shared_bytes,
                   const AttentionLaunch& arguments, const Context& context) {
  if (arguments.tiling.count() == 0) return;
  allow_shared_memory(reinterpret_cast<const void*>(kernel), shared_bytes, context);
  kernel<<<arguments.tiling.count(), threads, shared_bytes, context.stream>>>(arguments);
  gpu::check_launch();
}

}  // namespace torchkeel::cuda::sm80
