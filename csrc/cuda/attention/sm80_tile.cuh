// Tiles of attention's tensors in shared memory: how rows get there, and how mma.sync's operands
// are read.
#pragma once

#include "cuda/attention/fragments.cuh"

namespace torchkeel::cuda::sm80 {

template <class T, int kRows, int kWidth>
struct SharedTile {
  static constexpr int kChunks = ceil_div(kWidth * sizeof(T), kChunkBytesPerRow);
  static constexpr int kBytes = kRows * kChunks * kChunkBytesPerRow;

  uint32_t address;

  // Of the 16 bytes number `piece` in a row.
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
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      const int piece = 8 * chunk + threadIdx.x % 8;
      if constexpr (kIsTuring<T>) {
        store_piece(at(row, piece), read_piece(from, piece, exists, width));
      } else {
        copy_or_clear(at(row, piece), from + 16 * piece, exists && has(piece, width), policy...);
      }
    }
  }

  __device__ __forceinline__ static bool has(int piece, int width) {
    return 16 / int(sizeof(T)) * piece < width;
  }

  __device__ __forceinline__ static uint4 read_piece(const char* row, int piece, bool exists,
                                                     int width) {
    return exists && has(piece, width) ? __ldg(reinterpret_cast<const uint4*>(row) + piece)
                                       : uint4{};
  }

  // Calls `f` with each row that this thread has a share in loading.
  template <int kThreads, class F>
  __device__ __forceinline__ static void for_each_row(F f) {
#pragma unroll
    for (int first = 0; first < kRows; first += kThreads / 8) f(first + int(threadIdx.x / 8));
  }

  // Likewise for all rows, where they are adjacent in a tensor. Those past `rows` don't exist.
  template <int kThreads, class... Policy>
  __device__ __forceinline__ void load_rows(const Heads& tensor, const Extent& extent, Range rows,
                                            int head, int width, Policy... policy) const {
    const int row = threadIdx.x % kThreads / 8, piece = threadIdx.x % 8, left = rows.size() - row;
    const char* from = row_at(tensor, extent, rows.begin, head) + (row * tensor.row + 16 * piece);
    const uint32_t to = address + swizzled(row, piece);
#pragma unroll
    for (int r = 0; r < kRows; r += kThreads / 8, from += kThreads / 8 * tensor.row) {
#pragma unroll
      for (int chunk = 0; chunk < kChunks; ++chunk) {
        copy_or_clear((to ^ r % 8 * 16) + (chunk * kRows + r) * kChunkBytesPerRow,
                      from + chunk * kChunkBytesPerRow,
                      r < (has(8 * chunk + piece, width) ? left : 0), policy...);
      }
    }
  }

  // For a multiple of 8 rows and an even piece, plus this lane's own. The swizzle is an exclusive
  // or, so all such addresses follow from one.
  __device__ __forceinline__ uint32_t at(int row, int piece, int own_row, int own_piece) const {
    return ((address + swizzled(own_row, own_piece)) ^ piece % 8 * 16) +
           (piece / 8 * kRows + row) * kChunkBytesPerRow;
  }

  // 16 rows from `row` on, and two pieces of each, as mma's A operand.
  __device__ __forceinline__ void load_left(uint32_t (&to)[4], int row, int piece) const {
    const int lane = threadIdx.x % 32;
    load_matrices<false>(to, at(row, piece, lane % 16, lane / 16));
  }

  // The same as two B operands, of which the rows are the columns.
  __device__ __forceinline__ void load_right(uint32_t (&to)[4], int row, int piece) const {
    const int lane = threadIdx.x % 32;
    load_matrices<false>(to, at(row, piece, lane / 16 * 8 + lane % 8, lane / 8 % 2));
  }

  // Likewise, where the rows are the terms.
  __device__ __forceinline__ void load_terms(uint32_t (&to)[4], int row, int piece) const {
    const int lane = threadIdx.x % 32;
    load_matrices<true>(to, at(row, piece, lane % 16, lane / 16));
  }
};

// q or k, or for `tensor` 1 the output's gradient or v.
TK_INLINE const Heads& side_of(const AttentionLaunch& launch, bool keys, int tensor) {
  const AttentionProblem& p = launch.p;
  return keys ? (tensor == 0 ? p.k : p.v) : (tensor == 0 ? p.q : launch.g.out);
}

__device__ __forceinline__ const char* side_row(const AttentionLaunch& launch, const Work& w,
                                                bool keys, int tensor, int position, int head) {
  return row_at(side_of(launch, keys, tensor), keys ? w.s.k : w.s.q, position, head);
}

// The first threads, by `r`, copy the statistics of a block of queries, with kAsync as part of the
// next group of copies. Those past the end repeat the last.
template <bool kAsync = false>
__device__ __forceinline__ void load_statistics(ColumnStatistics* to, const AttentionLaunch& launch,
                                                const Work& w, const Block& block, int count,
                                                int r = threadIdx.x) {
  if (r >= count) return;
  const Statistics& known =
      launch.statistics()[launch.p.lse_index(w.s, lesser(block.first + r, w.end - 1), block.head)];
  if constexpr (!kAsync) {
    ColumnStatistics::set(to, r, known);
  } else {
    ColumnStatistics& own = to[r / 16];
    copy_async(&own.in(own.lse, r), &known.lse), copy_async(&own.in(own.delta, r), &known.delta);
  }
}

}  // namespace torchkeel::cuda::sm80
