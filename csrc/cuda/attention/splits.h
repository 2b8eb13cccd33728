// Where tiles of queries are too few to fill the GPU, or their sequences too unequal, forward
// splits the keys among several workers, and a second kernel merges the results.
//
// Lengths that the host knows give every sequence the same number of splits. Those on the device go
// on a KeyLine where they can. Otherwise a small kernel first makes a plan there, in which long
// sequences have more. It and the merge then also do the work of gpu/attention/guard.cuh, which
// spares a fourth kernel.
#pragma once

#include "cuda/attention/key_line.h"
#include "gpu/attention/served.h"

namespace torchkeel::cuda {

// A part's line of the plan. It has the totals of the parts before it: of their Works, of their
// rows that need merging, and of those rows' splits. One more line follows the last part's.
struct Share {
  int first_work, first_row, first_partial;
  int splits;  // in the last line it is 0, and free for a kernel to count in
};

// What the guard's blocks have found, by part.
struct Faults {
  int* found;
  int count;

  TK_INLINE bool has(int part) const { return part < count && found[part] != 0; }
};

class Splits {
 public:
  // `wanted` is 0 to have the number chosen.
  Splits(const AttentionProblem&, const Workers&, int wanted, const Context&);

  // To follow the kernel.
  gpu::Served merge(const AttentionProblem&, const Context&) const;

  KeyLine line;

 private:
  int count_;  // 0 with a line or a plan
  Faults faults_{};

 public:
  Tiling tiling;
  Partials<float> partials{};
  Share* plan = nullptr;
  int works;  // with a plan, at most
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
