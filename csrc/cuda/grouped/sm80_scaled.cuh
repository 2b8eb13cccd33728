// Grouped GEMM with weights of 8 bits, on the 16-bit tensor cores of sm_80 and later.
//
// A block takes a tile of 32 or 64 by 128, in slices as deep as a block of scales. Each of its four
// warps has 32 columns of all rows, and so widens each weight once, in registers. A slice's sums
// are scaled in float32. The order of a sum's terms is free, so a thread takes 16 adjacent ones of
// each 64. Weights are the left operand, with even columns in its upper rows and odd ones in the
// lower.
#pragma once

#include "common/grouped/scaled.h"
#include "cuda/bytes.cuh"
#include "cuda/context.h"
#include "gpu/grouped/tiles.cuh"

namespace torchkeel::cuda {
namespace sm80::scaled {

using gpu::Layout;
constexpr int kThreads = 128, kCols = 128, kDepth = 1 << kScaleBlockShift, kStages = 3;
constexpr int kWeightBytes = kCols * kDepth;
constexpr int stage_bytes(int rows) { return kWeightBytes + 2 * rows * kDepth; }

// A slice of a matrix whose lines lie along the depth. In shared memory, what a warp reads at once
// is 64 bytes of each of eight adjacent lines, with no gap. With kParts, the even of each 16 lines
// come before the odd.
template <class T, int kLines, bool kParts = false>
struct Along {
  static constexpr int kPieces = kDepth * sizeof(T) / 16;

  __device__ static int place(int line, int piece) {
    const int part = sizeof(T) == 1 ? piece / 4 : piece / 8 * 2 + piece % 2;
    const int thread = sizeof(T) == 1 ? piece % 4 : piece / 2 % 4;
    if (kParts) line = line / 16 * 16 + line % 2 * 8 + line % 16 / 2;
    return (part * kLines + line) * 64 + thread * 16;
  }

  // Lines that don't exist feed only sums that are never stored.
  __device__ __forceinline__ static void fetch(uint32_t to, const char* from, int64_t stride,
                                               int lines, int depth, uint64_t policy) {
    constexpr int kAtOnce = kThreads / kPieces;
    const int piece = threadIdx.x % kPieces, first = threadIdx.x / kPieces;
    const int bytes = clamped(depth * int(sizeof(T)) - 16 * piece, 0, 16);
    from += first * stride + 16 * piece;
#pragma unroll
    for (int line = 0; line < kLines; line += kAtOnce, from += kAtOnce * stride) {
      if (first + line < lines)
        copy_async(to + place(first, piece) + 64 * line, from, bytes, policy);
    }
  }

  // The thread's 16 terms from half `half` of the slice, of one of eight lines from `line` on.
  template <class Wide>
  __device__ __forceinline__ static void read(uint32_t (&pairs)[8], uint32_t slice, int line,
                                              int half) {
    const uint32_t own = slice + line * 64 + threadIdx.x % 32 * 16;
    uint4 first, second;
    if constexpr (sizeof(T) == 1) {
      const uint4 given = load_piece(own + half * kLines * 64);
      first = widened<Wide, T>(given.x, given.y), second = widened<Wide, T>(given.z, given.w);
    } else {
      first = load_piece(own + 2 * half * kLines * 64),
      second = load_piece(own + (2 * half + 1) * kLines * 64);
    }
    memcpy(pairs, &first, 16), memcpy(pairs + 4, &second, 16);
  }
};

template <class T>
struct WeightsAlong : Along<T, kCols, true> {
  // For the even and the odd of 16 columns.
  template <class Wide>
  __device__ __forceinline__ static void read(uint32_t (&even)[8], uint32_t (&odd)[8],
                                              uint32_t slice, int col, int half) {
    Along<T, kCols, true>::template read<Wide>(even, slice, col, half);
    Along<T, kCols, true>::template read<Wide>(odd, slice, col + 8, half);
  }
};

// A slice of weights with a row for each term. A transposing load takes two bytes for one number,
// and so parts the even columns from the odd.
template <class T>
struct WeightsAcross {
  __device__ static int place(int term, int piece) {
    return term * kCols + (piece ^ (term / 16 % 4 * 2 + term % 2)) * 16;
  }

  __device__ __forceinline__ static void fetch(uint32_t to, const char* from, int64_t stride,
                                               int cols, int depth, uint64_t policy) {
    const int piece = threadIdx.x % 8, bytes = clamped(cols - 16 * piece, 0, 16);
#pragma unroll
    for (int first = 0; first < kDepth; first += kThreads / 8) {
      const int term = first + threadIdx.x / 8;
      copy_async(to + place(term, piece), from + term * stride + 16 * piece,
                 term < depth ? bytes : 0, policy);
    }
  }

  template <class Wide>
  __device__ __forceinline__ static void read(uint32_t (&even)[8], uint32_t (&odd)[8],
                                              uint32_t slice, int col, int half) {
    const int lane = threadIdx.x % 32,
              term = 64 * half + lane % 8 / 2 * 16 + lane / 8 * 2 + lane % 2;
#pragma unroll
    for (int i = 0; i < 8; i += 4) {
      uint32_t given[4];
      load_matrices<true>(given, slice + place(term + 2 * i, col / 16));
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        even[i + j] = pair_of<Wide, T, 0, 2>(given[j]),
                 odd[i + j] = pair_of<Wide, T, 1, 3>(given[j]);
      }
    }
  }
};

template <class X, class W, Layout kLayout, int kRows>
__global__ void __launch_bounds__(kThreads, kRows == 64 ? 2 : 3)
    kernel(const __grid_constant__ ScaledProblem p, const gpu::TileGrid<kRows, kCols, 1> grid) {
  constexpr int kStageBytes = stage_bytes(kRows);
  extern __shared__ __align__(128) char dynamic_shared[];
  using Wide = std::conditional_t<sizeof(X) == 1, fp16, X>;
  constexpr bool kAlong = kLayout == Layout::kAlongAlong;
  using Weights = std::conditional_t<kAlong, WeightsAlong<W>, WeightsAcross<W>>;
  ScaledGemm g;
  if (!grid.template find<Wide, kLayout>(p, g)) return;
  const int rows = g.m, cols = g.n, depth = g.k, lane = threadIdx.x % 32,
            first_col = threadIdx.x / 32 * 32;
  const uint32_t stages = shared_address(dynamic_shared);
  const uint64_t of_x = cache_policy(false),
                 of_w = cache_policy(rows < kRows && p.m < kRows * p.groups);
  auto fetch = [&](int term, int stage) TK_INLINE_LAMBDA {
    if (term < depth) {
      const uint32_t to = stages + stage * kStageBytes;
      const int left = lesser(depth - term, kDepth);
      Weights::fetch(to, g.b.at(term, 0), kAlong ? g.b.col : g.b.row, cols, left, of_w);
      Along<X, kRows>::fetch(to + kWeightBytes, g.a.at(0, term), g.a.row * sizeof(X), rows, left,
                             of_x);
    }
    commit_copies();
  };
  // Element e of the fragment j of eight rows t has the column own_col + 16 j + e / 2, and the row
  // own_row + 8 t + e % 2.
  const int own_col = first_col + lane / 4 * 2, own_row = lane % 4 * 2;

#pragma unroll 1
  for (int stage = 0; stage < kStages - 1; ++stage) fetch(stage * kDepth, stage);
  float sums[kRows / 8][2][4] = {};
  for (int term = 0, stage = 0; term < depth; term += kDepth, stage = (stage + 1) % kStages) {
    float of_cols[4];
#pragma unroll
    for (int i = 0; i < 4; ++i)
      of_cols[i] = __ldg(g.b.scale(term, lesser(own_col + i / 2 * 16 + i % 2, cols - 1)));
    wait_copies<kStages - 2>();
    __syncthreads();
    fetch(term + (kStages - 1) * kDepth, (stage + kStages - 1) % kStages);
    const uint32_t slice = stages + stage * kStageBytes;
    uint32_t left[2][2][16];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      uint32_t even[8], odd[8];
      Weights::template read<Wide>(even, odd, slice, first_col + i % 2 * 16, i / 2);
#pragma unroll
      for (int k = 0; k < 16; ++k) left[i / 2][i % 2][k] = (k % 2 ? odd : even)[k / 2];
    }
    // Sixteen rows at a time, so that four sums are under way.
#pragma unroll
    for (int first = 0; first < kRows / 8; first += 2) {
      if (8 * first >= rows) break;
      float parts[2][2][4] = {}, of_rows[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int row = lesser(own_row + 8 * (first + i / 2) + i % 2, rows - 1);
        of_rows[i] = sizeof(X) == 1 ? __ldg(g.a.scale(row, term)) : 1;
      }
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        uint32_t right[2][8];
#pragma unroll
        for (int t = 0; t < 2; ++t)
          Along<X, kRows>::template read<Wide>(right[t], slice + kWeightBytes, 8 * (first + t),
                                               half);
#pragma unroll
        for (int i = 0; i < 16; ++i) {
          const int k = i / 4, t = i / 2 % 2, j = i % 2;
          mma<Wide>(parts[t][j], left[half][j] + 4 * k, right[t][2 * k], right[t][2 * k + 1]);
        }
      }
#pragma unroll
      for (int i = 0; i < 16; ++i) {
        const int t = i / 8, j = i / 4 % 2, e = i % 4;
        sums[first + t][j][e] += parts[t][j][e] * of_rows[2 * t + e % 2] * of_cols[2 * j + e / 2];
      }
    }
  }

  // The result has the type of a wide x, or else bf16.
  using C = std::conditional_t<sizeof(X) == 1, bf16, X>;
#pragma unroll
  for (int i = 0; i < kRows / 2; ++i) {
    const int t = i / 4, j = i / 2 % 2, e = i % 2, row = own_row + 8 * t + e,
              col = own_col + 16 * j;
    if (row < rows && col < cols) {
      *reinterpret_cast<uint32_t*>(static_cast<C*>(g.c.data) + row * g.c.row + col) =
          pack_pair<C>(sums[t][j][e], sums[t][j][e + 2]);
    }
  }
}

}  // namespace sm80::scaled

// x has 16 bits, or the weights' type W.
template <class W>
void grouped_scaled_sm80(const ScaledProblem& p, const Context& context) {
  using namespace sm80::scaled;
  auto launch = [&](auto x) {
    using X = decltype(x);
    auto start = [&](auto chosen, auto rows) {
      constexpr int kRows = decltype(rows)::value, kBytes = kStages * stage_bytes(kRows);
      allow_shared_memory(reinterpret_cast<const void*>(chosen), kBytes, context);
      gpu::TileGrid<kRows, kCols, 1>::launch(chosen, p, kThreads, kBytes, context);
    };
    // With shorter tiles more blocks run at once, and so more weights are on their way.
    if constexpr (sizeof(X) == 2) {
      if (p.b.row == 1 && p.m < 16 * p.groups)
        return start(kernel<X, W, Layout::kAlongAlong, 32>, std::integral_constant<int, 32>{});
    }
    start(p.b.row == 1 ? kernel<X, W, Layout::kAlongAlong, 64>
                       : kernel<X, W, Layout::kAlongAcross, 64>,
          std::integral_constant<int, 64>{});
  };
  p.of_a.bytes != ByteType::kNone ? launch(W{})
  : p.dtype == DType::kFp16       ? launch(fp16{})
                                  : launch(bf16{});
}

}  // namespace torchkeel::cuda
