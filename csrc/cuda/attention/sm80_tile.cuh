// Loads and matrix products of attention on mma.sync, over tiles in shared memory.
#pragma once

#include "cuda/attention/fragments.cuh"
#include "cuda/operands.cuh"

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
        copy_async(at(row, piece), from + 16 * piece, exists && has(piece, width) ? 16 : 0,
                   policy...);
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
  template <int kThreads>
  __device__ __forceinline__ void load_rows(const Heads& tensor, const Extent& extent, Range rows,
                                            int head, int width) const {
    const char* from = row_at(tensor, extent, rows.begin + threadIdx.x / 8, head);
    for_each_row<kThreads>([&](int r) TK_INLINE_LAMBDA {
      load_row(r, from, r < rows.size(), width);
      from += kThreads / 8 * tensor.row;
    });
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

// x[t] += rows from a_row + 16 t on of `a`, times the 2 kCount rows from b_row on of `b`.
template <Owns kOwns, class T, int kTiles, int kCount, int kARows, int kBRows, int kWidth>
__device__ __forceinline__ void multiply(float (&x)[kTiles][kCount],
                                         SharedTile<T, kARows, kWidth> a, int a_row,
                                         SharedTile<T, kBRows, kWidth> b, int b_row) {
  constexpr int kLoads = sizeof(T) / 2, kPieces = kWidth * sizeof(T) / 16;
  constexpr int kAtOnce = sizeof(T) == 4 && kTiles == 1 && kCount >= 16 ? 4 : 2;
  // float32's code would outgrow the instruction cache.
#pragma unroll(sizeof(T) == 2 ? kPieces : kTiles * kCount > 16 ? 1 : 2)
  for (int piece = 0; piece < kPieces; piece += 2 * kLoads) {
    Operand<T, 16> left[kTiles];
    Operand<T, 8> right[kAtOnce];
    uint32_t loaded[4];
#pragma unroll
    for (int i = 0; i < kTiles * kLoads; ++i) {
      a.load_left(loaded, a_row + 16 * (i / kLoads), piece + 2 * (i % kLoads));
#pragma unroll
      for (int j = 0; j < 4; ++j) left[i / kLoads].set(i % kLoads * 4 + j, loaded[j]);
    }
#pragma unroll
    for (int e = 0; e < kCount; e += 4 * kAtOnce) {
#pragma unroll
      for (int i = 0; i < kLoads * kAtOnce / 2; ++i) {
        b.load_right(loaded, b_row + 2 * e + i / kLoads * 16, piece + i % kLoads * 2);
#pragma unroll
        for (int j = 0; j < 4; ++j)
          right[i / kLoads * 2 + j / 2].set(i % kLoads * 2 + j % 2, loaded[j]);
      }
      add_products<kOwns == Owns::kKeys>(x, e, left, right);
    }
  }
}

// sums[t] from `first` on += x[t], times the 2 kCount rows from b_row on of `b`.
//
// No load transposes float32, so there a thread reads four adjacent columns for four products.
// Element 4 j + i of each 16 sums then has column 4 (2 (lane % 4) + i % 2) + j of 32. And TF32's
// terms t and t + 4 are the rows 2 t and 2 t + 1, since those are the weights that the thread has.
template <class T, int kTiles, int kSums, int kCount, int kBRows, int kWidth>
__device__ __forceinline__ void accumulate(float (&sums)[kTiles][kSums],
                                           const float (&x)[kTiles][kCount],
                                           SharedTile<T, kBRows, kWidth> b, int b_row,
                                           int first = 0) {
  constexpr int kAtOnce = sizeof(T);
#pragma unroll
  for (int i = 0; i < kCount; i += 8) {
    Operand<T, 16> left[kTiles];
#pragma unroll
    for (int t = 0; t < kTiles; ++t) {
#pragma unroll
      for (int j = 0; j < left[t].kCount; ++j) {
        if constexpr (sizeof(T) == 4) {
          left[t].set(j, __float_as_uint(x[t][i + j / 4 * 4 + j % 2 * 2 + j / 2 % 2]));
        } else {
          left[t].set(j, pack_pair<T>(x[t][i + 2 * j], x[t][i + 2 * j + 1]));
        }
      }
    }
#pragma unroll
    for (int e = 0; e < kWidth / 2; e += 4 * kAtOnce) {
      Operand<T, 8> right[kAtOnce];
      if constexpr (sizeof(T) == 4) {
#pragma unroll
        for (int j = 0; j < 4; ++j) {
          const int row = b_row + 2 * i + j / 2 * 8 + first_col() + j % 2;
          const uint4 four = load_piece(b.at(row, e / 2 + threadIdx.x % 32 / 4));
          right[0].set(j, four.x), right[1].set(j, four.y), right[2].set(j, four.z),
              right[3].set(j, four.w);
        }
      } else {
        uint32_t loaded[4];
        b.load_terms(loaded, b_row + 2 * i, e / 4);
#pragma unroll
        for (int j = 0; j < 4; ++j) right[j / 2].set(j % 2, loaded[j]);
      }
      add_products(sums, first + e, left, right);
    }
  }
}

// q or k, or for `tensor` 1 the output's gradient or v.
TK_INLINE const Heads& side_of(const AttentionLaunch& launch, bool keys, int tensor) {
  const AttentionProblem& p = launch.p;
  return keys ? (tensor == 0 ? p.k : p.v) : (tensor == 0 ? p.q : launch.g.out);
}

__device__ __forceinline__ const char* side_row(const AttentionLaunch& launch, const Work& w,
                                                bool keys, int tensor, int position, int head) {
  return row_at(side_of(launch, keys, tensor), keys ? w.s.k : w.s.q, position, head);
}

// The first threads copy the statistics of a block of queries, with kAsync as part of the next
// group of copies. Those past the end repeat the last.
template <bool kAsync = false>
__device__ __forceinline__ void load_statistics(ColumnStatistics* to, const AttentionLaunch& launch,
                                                const Work& w, const Block& block, int count) {
  const int r = threadIdx.x;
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
