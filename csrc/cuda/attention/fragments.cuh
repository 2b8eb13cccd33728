// Where attention's scores lie in the registers of the tensor cores, and whose each one is.
//
// mma and wgmma lay sums out alike. A warp has 16 rows, of which a thread has two, 8 apart. Element
// e of its array is in row e / 2 % 2 of those, and in column 8 (e / 4) + 2 (lane % 4) + e % 2.
#pragma once

#include "cuda/ampere.cuh"
#include "gpu/attention/scores.cuh"

namespace torchkeel::cuda {

// The errors of these are below the rounding of a 16-bit type.
struct FastMath : gpu::ExactMath<float> {
  __device__ __forceinline__ static float exp2(float x) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
  }

  __device__ __forceinline__ static float log2(float x) {
    asm("lg2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
  }

  __device__ __forceinline__ static float tanh(float x) {
    asm("tanh.approx.f32 %0, %0;" : "+f"(x));
    return x;
  }
};

using Scorer = torchkeel::Scorer<FastMath>;
using Statistics = RowStatistics<float>;

// What every tuned attention kernel is given.
struct AttentionLaunch {
  AttentionProblem p;
  Scoring<float> scoring;
  Tiling tiling;
  Partials<float> partials;  // decode
  AttentionGradients g;      // backward

  __device__ const Statistics* statistics() const {
    return static_cast<const Statistics*>(g.statistics);
  }
};

__device__ __forceinline__ constexpr int row_of(int e) { return e / 2 % 2; }
__device__ __forceinline__ constexpr int col_of(int e) { return e / 4 * 8 + e % 2; }
__device__ __forceinline__ int first_col() { return threadIdx.x % 4 * 2; }

// Rounds sums to T, as the A operand of the next product.
template <class T, int kCount>
__device__ __forceinline__ void pack(uint32_t (&to)[kCount / 2], const float (&from)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount / 2; ++i) to[i] = pack_pair<T>(from[2 * i], from[2 * i + 1]);
}

// Stands in for a Tiling that folds no heads, and spares its divisions.
struct Unfolded {
  __device__ static int position(int row) { return row; }
  __device__ static int head(const Work& w, int) { return w.head; }
};

// A thread's two rows among the 16 of a warp that start at `first` in the work's tile.
struct OwnRows {
  int position[2], head[2];
  bool exists[2];
  Range common;  // what each of the warp's rows sees

  template <class Rows>
  __device__ __forceinline__ OwnRows(const Rows& tiling, const Work& w, int first) {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const int row = first + threadIdx.x % 32 / 4 + 8 * r;
      position[r] = tiling.position(w.row + row), head[r] = tiling.head(w, w.row + row);
      exists[r] = row < w.rows;
    }
    common = w.seen_by_all(tiling.position(w.row + first), tiling.position(w.row + first + 15));
  }

  // A bit for each of the thread's columns that lie before `col`. Bits become predicates eight at a
  // time, where comparing takes two instructions for each score.
  __device__ __forceinline__ static uint32_t before(int col) {
    const unsigned rest = greater(col - first_col(), 0);
    return __funnelshift_lc(~0u, 0, rest / 8 * 2 + lesser(rest % 8, 2u));
  }

  // Sets to `value` what the rows don't see, of a block's columns.
  template <int kCount>
  __device__ __forceinline__ void mask(const Work& w, const Block& block, float (&x)[kCount],
                                       float value) const {
    if (!block.needs_mask(common)) return;
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const Range range = w.seen_by(position[r]);
      const uint32_t seen = before(range.end - block.first) & ~before(range.begin - block.first);
#pragma unroll
      for (int i = 0; i < kCount / 2; ++i) {
        if ((seen & 1u << i) == 0) x[i / 2 * 4 + 2 * r + i % 2] = value;
      }
    }
  }

  // Calls `f(element, scorer, pair)` for each of the thread's scores in a block.
  template <Owns kOwns, int kCount, class F>
  __device__ __forceinline__ void for_each_score(const Scoring<float>& scoring, const Work& w,
                                                 const Block& block, F f) const {
    constexpr bool kKeys = kOwns == Owns::kKeys;
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const Scorer scorer = gpu::scorer_of<FastMath>(scoring, w.s, kKeys ? block.head : head[r]);
#pragma unroll
      for (int e = 0; e < kCount; ++e) {
        if (row_of(e) != r) continue;
        const int other = block.first + first_col() + col_of(e);
        f(e, scorer, kKeys ? Scorer::Pair{other, position[r]} : Scorer::Pair{position[r], other});
      }
    }
  }

  // Writes the rows of `sums` times `factor` to a tensor. Neighbours trade halves first, so that
  // four threads fill a whole 32-byte sector.
  template <class T, int kCount>
  __device__ __forceinline__ void store(const Heads& tensor, const Extent& extent, int width,
                                        const float (&sums)[kCount],
                                        const float (&factor)[2]) const {
    const bool odd = threadIdx.x % 2;
    const int col = threadIdx.x % 4 / 2 * 4 + odd * 8;
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      T* to = reinterpret_cast<T*>(row_at(tensor, extent, position[r], head[r])) + col;
#pragma unroll
      for (int e = 2 * r; e < kCount; e += 8) {
        const uint32_t left = pack_pair<T>(sums[e] * factor[r], sums[e + 1] * factor[r]);
        const uint32_t right = pack_pair<T>(sums[e + 4] * factor[r], sums[e + 5] * factor[r]);
        const uint32_t traded = gpu::exchange(odd ? left : right, 1);
        if (exists[r] && col + col_of(e) < width) {
          *reinterpret_cast<uint2*>(to + col_of(e)) = {odd ? traded : left, odd ? right : traded};
        }
      }
    }
  }
};

}  // namespace torchkeel::cuda
