// Where tiles of queries are too few to fill the GPU, or their sequences too unequal, forward
// splits the keys among several workers, and a second kernel merges the results.
//
// Lengths that the host knows give every sequence the same number of splits. Where they are on the
// device, a small kernel first makes a plan there, in which long sequences have more. It and the
// merge then also do the work of gpu/attention/guard.cuh, which spares a fourth kernel.
#pragma once

#include "common/attention/tiling.h"
#include "cuda/context.h"
#include "gpu/attention/served.h"

namespace torchkeel::cuda {

// A part's line of the plan. It has the totals of the parts before it: of their Works, of their
// rows that need merging, and of those rows' splits. One more line follows the last part's.
struct Share {
  int first_work, first_row, first_partial;
  int splits;  // in the last line it is 0, and free for a kernel to count in
};

// The plan where sequences turn out to be about equally long. Each block sees that for itself, and
// starts 2 microseconds before the plan's kernel could tell it.
struct EvenPlan {
  int splits;  // 0 where the problem is not simple
  int least_keys;
  int first_wave;  // later Works find the plan made
  Divisor works;   // of a sequence

#if defined(__CUDACC__)
  // Called by a whole warp.
  __device__ __forceinline__ bool holds(const AttentionProblem& p) const {
    if (splits == 0) return false;
    const int first = p.simple_sequence(0).k.length;
    bool is_near = first >= least_keys;
    for (int i = threadIdx.x % 32; i < p.batch; i += 32)
      is_near &= abs(p.simple_sequence(i).k.length - first) <= first / 32;
    return __all_sync(~0u, is_near);
  }
#endif

  TK_INLINE Share share(const AttentionProblem& p, int part) const {
    const int rows = splits > 1 ? part * p.q_rows * p.heads : 0;
    return {part * works, rows, rows * splits, part < p.batch ? splits : 0};
  }
};

// What the guard's blocks have found, by part.
struct Faults {
  int* found;
  int count;

  TK_INLINE bool has(int part) const { return part < count && found[part] != 0; }
};

// How a kernel takes work.
struct Workers {
  int rows, fold, step;  // as for Tiling
  int count;             // that run at once
  int least_keys;        // that are worth a split
  bool guard = false;    // whether they look for bad indices themselves
};

class Splits {
 public:
  // `wanted` is 0 to have the number chosen.
  Splits(const AttentionProblem&, const Workers&, int wanted, const Context&);

  // To follow the kernel.
  gpu::Served merge(const AttentionProblem&, const Context&) const;

 private:
  int count_;  // 0 with a plan
  Faults faults_{};

 public:
  Tiling tiling;
  Partials<float> partials{};
  Share* plan = nullptr;
  int works;  // with a plan, at most
  EvenPlan even{};
};

// Whether a call reads many keys for few queries, and is free to sum them in any grouping.
inline bool reads_a_cache(const AttentionProblem& p) {
  return !p.softmax && !p.q_used && mean_queries(p) <= 512 &&
         (p.splits > 1 || mean_keys(p) >= greater(512, 4 * mean_queries(p)));
}

// The `wanted` of a kernel whose tiles are large.
inline int wanted_splits(const AttentionProblem& p) { return reads_a_cache(p) ? p.splits : 1; }

#if defined(__CUDACC__)
// The last part whose `first` is at most `place`. Called by a whole warp.
__device__ __forceinline__ int find_share(const Share* plan, int parts, int Share::* first,
                                          int place) {
  auto last_of = [&](int start, int stride) TK_INLINE_LAMBDA {
    const int part = start + threadIdx.x % 32 * stride;
    return start +
           (__popc(__ballot_sync(~0u, part < parts && plan[part].*first <= place)) - 1) * stride;
  };
  return last_of(parts > 32 ? last_of(0, 32) : 0, 1);
}
#endif

}  // namespace torchkeel::cuda
