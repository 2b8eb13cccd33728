// Brings slices of a tile's operands through three stages of shared memory, with cp.async where
// they are aligned and with plain loads where they are not.
#pragma once

#include "cuda/ampere.cuh"
#include "cuda/context.h"
#include "gpu/grouped/long_sums.cuh"
#include "gpu/grouped/tiles.cuh"

namespace torchkeel::cuda::sm80 {

using gpu::Layout;
constexpr int kStages = 3, kThreads = 128;

// One operand. Its lines are the rows of A, or the columns of B.
template <class T, int kLines, int kDepth, bool kAlong>
class Operand {
  static constexpr int kPiece = 16 / sizeof(T), kWidth = kAlong ? kDepth : kLines;
  static constexpr int kHeight = kAlong ? kLines : kDepth, kPassStep = kThreads / (kWidth / kPiece);
  // The padding spreads the rows that a warp reads together over all banks.
  static constexpr int kPitch = kWidth + (sizeof(T) == 2 ? 8 : 4);

 public:
  static constexpr bool kAlongDepth = kAlong;
  static constexpr int kSliceSize = kHeight * kPitch;

  __device__ Operand(const void* data, int64_t stride, int lines)
      : stride_(stride),
        lines_(lines),
        aligned_(reinterpret_cast<uintptr_t>(data) % 16 == 0 && stride % kPiece == 0),
        next_(static_cast<const T*>(data) + slow() * stride + fast()) {}

  // Starts to copy the next slice, of which `depth` terms exist.
  __device__ __forceinline__ void fetch(T* slice, int depth) {
    const int count = clamped((kAlong ? depth : lines_) - fast(), 0, kPiece);
    const int limit = (kAlong ? lines_ : depth) - slow();
    T* const to = slice + slow() * kPitch + fast();
    if (aligned_) {
#pragma unroll
      for (int row = 0; row < kHeight; row += kPassStep) {
        copy_async(shared_address(to + row * kPitch), next_ + row * stride_,
                   row < limit ? count * sizeof(T) : 0);
      }
    } else {
#pragma unroll 1
      for (int row = 0; row < kHeight; row += kPassStep) {
        gpu::Pack<T, kPiece> held = {};
#pragma unroll
        for (int i = 0; i < kPiece; ++i) {
          if (row < limit && i < count) held.at[i] = next_[row * stride_ + i];
        }
        *reinterpret_cast<gpu::Pack<T, kPiece>*>(to + row * kPitch) = held;
      }
    }
    next_ += kAlong ? kDepth : kDepth * stride_;
  }

  __device__ static const T* at(const T* slice, int line, int term) {
    return slice + (kAlong ? line * kPitch + term : term * kPitch + line);
  }

 private:
  // This thread's place in a slice: along the dimension with stride 1, and along the other.
  __device__ static int fast() { return threadIdx.x % (kWidth / kPiece) * kPiece; }
  __device__ static int slow() { return threadIdx.x / (kWidth / kPiece); }

  const int64_t stride_;
  const int lines_;
  const bool aligned_;
  const T* next_;
};

template <class T, Layout kLayout, int kRows, int kCols, int kDepth, int kBand>
struct Pipeline {
  using A = Operand<T, kRows, kDepth, kLayout != Layout::kAcrossAcross>;
  using B = Operand<T, kCols, kDepth, kLayout == Layout::kAlongAlong>;
  using Grid = gpu::TileGrid<kRows, kCols, kBand>;
  static constexpr int kStageSize = A::kSliceSize + B::kSliceSize;

  template <class Kernel>
  static void launch(Kernel kernel, const GroupedProblem& p, const Context& context) {
    constexpr int kStageBytes = kStageSize * sizeof(T);
    allow_shared_memory(reinterpret_cast<const void*>(kernel), kStages * kStageBytes, context);
    // A shallow product asks only for the stages that it uses, so that more blocks fit.
    const int stages = lesser(ceil_div(p.k, kDepth), kStages);
    Grid::launch(kernel, p, kThreads, stages * kStageBytes, context);
  }

  // Calls `multiply(slice of A, slice of B)` for each step along the depth of `g`. That adds to
  // the thread's `sums`.
  template <class Sums, class Multiply>
  __device__ __forceinline__ static void run(const Gemm& g, Sums& sums, Multiply multiply) {
    extern __shared__ __align__(16) char dynamic_shared[];
    T* const shared = reinterpret_cast<T*>(dynamic_shared);
    A a(g.a.data, A::kAlongDepth ? g.a.row : g.a.col, g.m);
    B b(g.b.data, B::kAlongDepth ? g.b.col : g.b.row, g.n);
    auto fetch = [&](int stage, int left) {
      if (left > 0) {
        a.fetch(shared + stage * kStageSize, lesser(left, kDepth));
        b.fetch(shared + stage * kStageSize + A::kSliceSize, lesser(left, kDepth));
      }
      commit_copies();
    };
    auto add = [&](int terms) TK_INLINE_LAMBDA {
#pragma unroll 1
      for (int stage = 0; stage < kStages - 1; ++stage) fetch(stage, terms - stage * kDepth);
      int stage = 0;
      for (int left = terms; left > 0; left -= kDepth, stage = (stage + 1) % kStages) {
        wait_copies<kStages - 2>();
        __syncthreads();
        fetch((stage + kStages - 1) % kStages, left - (kStages - 1) * kDepth);
        multiply(shared + stage * kStageSize, shared + stage * kStageSize + A::kSliceSize);
      }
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
