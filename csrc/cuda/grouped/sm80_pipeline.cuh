// Brings slices of a tile's operands through stages of shared memory, with cp.async where
// they are aligned and with plain loads where they are not.
#pragma once

#include "cuda/ampere.cuh"
#include "cuda/context.h"
#include "gpu/grouped/long_sums.cuh"
#include "gpu/grouped/tiles.cuh"

namespace torchkeel::cuda::sm80 {

using gpu::Layout;

// One operand. Its lines are the rows of A, or the columns of B.
template <class T, int kLines, int kDepth, bool kAlong, int kThreads>
class Operand {
  static constexpr int kPiece = 16 / sizeof(T), kWidth = kAlong ? kDepth : kLines;
  static constexpr int kHeight = kAlong ? kLines : kDepth, kPassStep = kThreads / (kWidth / kPiece);
  // The rows that a warp reads together are spread over all banks: in 16 bits by a swizzle, which
  // leaves room for another stage, and otherwise by padding.
  static constexpr int kPitch = kWidth + (sizeof(T) == 2 ? 0 : 4);

 public:
  static constexpr bool kAlongDepth = kAlong;
  static constexpr int kBytes = kHeight * kPitch * sizeof(T);

  __device__ Operand(const void* data, int64_t stride, int lines)
      : stride_(stride),
        lines_(lines),
        is_aligned_(reinterpret_cast<uintptr_t>(data) % 16 == 0 && stride % kPiece == 0),
        next_(static_cast<const T*>(data) + slow() * stride + fast()) {}

  __device__ bool has_whole_pieces() const {
    return is_aligned_ && (kAlong || lines_ % kPiece == 0);
  }

  // Starts to copy the next slice, of which `depth` terms exist; with kSteady all, in whole pieces.
  template <bool kSteady>
  __device__ __forceinline__ void fetch(uint32_t slice, int depth) {
    auto to = [&](int row) TK_INLINE_LAMBDA { return slice + offset(row, 0, slow(), fast()); };
    const T* from = next_;
    next_ += kAlong ? kDepth : kDepth * stride_;
    if (kSteady || (has_whole_pieces() && depth >= kDepth)) {
#pragma unroll
      for (int row = 0; row < kHeight; row += kPassStep, from += kPassStep * stride_) {
        copy_or_clear(to(row), from, kAlong ? slow() + row < lines_ : fast() < lines_);
      }
    } else {
#pragma unroll 1
      for (int row = 0; row < kHeight; row += kPassStep, from += kPassStep * stride_) {
        const bool exists = slow() + row < (kAlong ? lines_ : depth);
        const int count = clamped((kAlong ? depth : lines_) - fast(), 0, exists ? kPiece : 0);
        if (is_aligned_) {
          copy_async(to(row), from, count * sizeof(T));
          continue;
        }
        gpu::Pack<T, kPiece> held = {};
#pragma unroll
        for (int i = 0; i < kPiece; ++i) {
          if (i < count) held.at[i] = from[i];
        }
        store_piece(to(row), reinterpret_cast<const uint4&>(held));
      }
    }
  }

  __device__ static uint32_t at(uint32_t slice, int line, int term) {
    return at(slice, 0, 0, line, term);
  }

  // Of a lane's own place in the square that starts at a line and a term.
  __device__ __forceinline__ static uint32_t at(uint32_t slice, int line, int term, int own_line,
                                                int own_term) {
    return slice + (kAlong ? offset(line, term, own_line, own_term)
                           : offset(term, line, own_term, own_line));
  }

 private:
  // `row` is a multiple of 8, and `col` shares no bit with `own_col`.
  __device__ __forceinline__ static int offset(int row, int col, int own_row, int own_col) {
    if constexpr (sizeof(T) != 2) return ((row + own_row) * kPitch + col + own_col) * sizeof(T);
    const int swizzle = (kWidth == 32 ? own_row >> 1 & 3 : own_row & 7) * 16;
    return (2 * (own_row * kPitch + own_col) ^ swizzle ^ 2 * col) + 2 * row * kPitch;
  }

  // This thread's place in a slice: along the dimension with stride 1, and along the other.
  __device__ static int fast() { return threadIdx.x % (kWidth / kPiece) * kPiece; }
  __device__ static int slow() { return threadIdx.x / (kWidth / kPiece); }

  const int64_t stride_;
  const int lines_;
  const bool is_aligned_;
  const T* next_;
};

template <class T, Layout kLayout, int kRows, int kCols, int kDepth, int kBand, int kThreads>
struct Pipeline {
  using A = Operand<T, kRows, kDepth, kLayout != Layout::kAcrossAcross, kThreads>;
  using B = Operand<T, kCols, kDepth, kLayout == Layout::kAlongAlong, kThreads>;
  using Grid = gpu::TileGrid<kRows, kCols, kBand>;
  static constexpr int kStages = sizeof(T) == 2 ? 128 / kDepth : 3;
  static constexpr int kStageBytes = A::kBytes + B::kBytes;

  template <class Kernel>
  static void launch(Kernel kernel, const GroupedProblem& p, const Context& context) {
    allow_shared_memory(reinterpret_cast<const void*>(kernel), kStages * kStageBytes, context);
    // A shallow product asks only for the stages that it uses, so that more blocks fit.
    const int stages = lesser(ceil_div(p.k, kDepth), kStages);
    Grid::launch(kernel, p, kThreads, stages * kStageBytes, context);
  }

  // Calls `preload` and `multiply` with the slices of A and B, for each step along the depth of
  // `g`. Then `postponed` follows the next step's `preload`, and so covers its reads of shared
  // memory. The last two add to the thread's `sums`. A warp that has no work calls none.
  template <class Sums, class Preload, class Multiply, class Postponed>
  __device__ __forceinline__ static void run(const Gemm& g, Sums& sums, bool has_work,
                                             Preload preload, Multiply multiply,
                                             Postponed postponed) {
    extern __shared__ __align__(16) char dynamic_shared[];
    const uint32_t shared = __shfl_sync(~0u, shared_address(dynamic_shared), 0);
    A a(g.a.data, A::kAlongDepth ? g.a.row : g.a.col, g.m);
    B b(g.b.data, B::kAlongDepth ? g.b.col : g.b.row, g.n);
    // Where all warps have work, steps before the last few are steady: they have no branch.
    const bool steadies =
        __syncthreads_and(has_work) && a.has_whole_pieces() && b.has_whole_pieces();
    auto fetch = [&](auto steady, int stage, int left) TK_INLINE_LAMBDA {
      if (steady || left > 0) {
        a.template fetch<decltype(steady)::value>(shared + stage * kStageBytes, left);
        b.template fetch<decltype(steady)::value>(shared + stage * kStageBytes + A::kBytes, left);
      }
      commit_copies();
    };
    auto add = [&](int left) TK_INLINE_LAMBDA {
      constexpr std::false_type kAny;
#pragma unroll 1
      for (int stage = 0; stage < kStages - 1; ++stage) fetch(kAny, stage, left - stage * kDepth);
      int stage = 0;
      auto arrive = [&](auto steady) TK_INLINE_LAMBDA {
        if (!steady && left <= 0) return;
        wait_copies<kStages - 2>();
        __syncthreads();
        if (steady || has_work)
          preload(shared + stage * kStageBytes, shared + stage * kStageBytes + A::kBytes);
      };
      auto step = [&](auto steady) TK_INLINE_LAMBDA {
        auto fetch_ahead = [&]() TK_INLINE_LAMBDA {
          fetch(steady, stage == 0 ? kStages - 1 : stage - 1, left - (kStages - 1) * kDepth);
        };
        // The products start sooner without it, but a lone stage on its way needs the head start.
        constexpr bool kFetchesFirst = !decltype(steady)::value || kStages == 2;
        if (kFetchesFirst) fetch_ahead();
        if (steady || has_work)
          multiply(shared + stage * kStageBytes, shared + stage * kStageBytes + A::kBytes);
        if (!kFetchesFirst) fetch_ahead();
        stage = stage == kStages - 1 ? 0 : stage + 1, left -= kDepth;
        arrive(steady);
        if (steady || has_work) postponed();
      };
      arrive(kAny);
      if constexpr (sizeof(T) == 2) {
#pragma unroll 1
        while (steadies && left >= kStages * kDepth) step(std::true_type{});
      }
      while (left > 0) step(kAny);
    };
    using Real = Accumulator<T>;
    constexpr int kRun = sizeof(T) == 2 ? gpu::kMatrixRun : gpu::kExactRun;
    gpu::sum_in_runs<kRun, sizeof(Sums) / sizeof(Real)>(reinterpret_cast<Real*>(&sums), g.k, add);
  }
};

// Writes two adjacent elements of C, as far as they lie inside the tile.
template <class T>
__device__ __forceinline__ void store_pair(const Gemm& g, int row, int col, gpu::Pack<T, 2> pair,
                                           bool once = false) {
  if (row >= int(g.m) || col >= int(g.n)) return;
  T* const to = static_cast<T*>(g.c.data) + row * g.c.row + col;
  if (col + 1 < int(g.n) && gpu::is_aligned_for<gpu::Pack<T, 2>>(to)) {
    gpu::store_pack(to, pair, once);
  } else {
    to[0] = pair.at[0];
    if (col + 1 < int(g.n)) to[1] = pair.at[1];
  }
}

}  // namespace torchkeel::cuda::sm80
