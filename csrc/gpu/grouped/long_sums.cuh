// Cuts a long sum into runs, each of which starts again from nothing.
//
// A running sum rounds at every step, and tensor cores always round towards 0. So its error grows
// with its length, to 2% over 4 million terms. Between runs, sums are added to a thread's totals.
#pragma once

#include "common/math.h"
#include "gpu/convert.cuh"
#include "gpu/launch.cuh"

namespace torchkeel::gpu {

// The terms in a run of tensor cores, which lose less there than rounding to 16 bits does; and in
// a run of any other kind, whose result may be kept in full.
inline constexpr int kMatrixRun = 16384, kExactRun = 2048;

// The totals of the runs that have ended, for a thread's kCount sums.
template <class Real, int kCount>
class RunTotals {
 public:
  __device__ __forceinline__ Real operator[](int i) const {
    return totals_[i / 4 + zero()].at[i % 4];
  }

  // Ends a run, for a caller that clears the sums itself.
  __device__ __forceinline__ void add(const Real* sums, bool is_first) {
#pragma unroll
    for (int i = 0; i < kCount; i += 4) {
      Pack<Real, 4> four = read(i, is_first);
#pragma unroll
      for (int e = 0; e < 4; ++e) four.at[e] += sums[i + e];
      totals_[i / 4 + zero()] = four;
    }
  }

  // Ends a run. What a total can't hold stays in the sum, so the number of runs adds no error.
  __device__ __forceinline__ void take(Real* sums, bool is_first) {
#pragma unroll
    for (int i = 0; i < kCount; i += 4) {
      Pack<Real, 4> four = read(i, is_first);
#pragma unroll
      for (int e = 0; e < 4; ++e) {
        const Real total = four.at[e] + sums[i + e], rest = sums[i + e] - (total - four.at[e]);
        four.at[e] = total, sums[i + e] = rest - rest == 0 ? rest : 0;  // an infinity leaves none
      }
      totals_[i / 4 + zero()] = four;
    }
  }

  // Multiplies total i by `factor(i)`.
  template <class Factor>
  __device__ __forceinline__ void scale(Factor factor) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) totals_[i / 4 + zero()].at[i % 4] *= factor(i);
  }

 private:
  __device__ __forceinline__ Pack<Real, 4> read(int i, bool is_first) const {
    return is_first ? Pack<Real, 4>{} : totals_[i / 4 + zero()];
  }

  // An index that the compiler can't know keeps the totals in the thread's memory, where they cost
  // a short sum no register. An AMD GPU has registers to spare.
  __device__ __forceinline__ static int zero() {
#if defined(__HIPCC__)
    return 0;
#else
    return threadIdx.z;
#endif
  }

  Pack<Real, 4> totals_[kCount / 4];
};

// Calls `add(count)` for each run of `terms` in turn, which adds that many more to the thread's
// `sums`. A test inside its own loop would be compiled to predicates, and slow every step.
template <int kRun, int kCount, class Real, class Add>
__device__ __forceinline__ void sum_in_runs(Real* sums, int64_t terms, Add add) {
  RunTotals<Real, kCount> totals;
  bool is_first = true;
#pragma unroll 1
  for (int64_t left = terms;; left -= kRun, is_first = false) {
    add(int(lesser(left, kRun)));
    if (left <= kRun) break;
    totals.take(sums, is_first);
    __syncthreads();
  }
  if (is_first) return;
#pragma unroll
  for (int i = 0; i < kCount; ++i) sums[i] += totals[i];
}

}  // namespace torchkeel::gpu
