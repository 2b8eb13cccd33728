// The arithmetic on one score, and on one row's softmax, that all GPU kernels share.
#pragma once

#include "common/attention/scoring.h"
#include "common/attention/tiling.h"
#include "gpu/convert.cuh"
#include "gpu/launch.cuh"

namespace torchkeel::gpu {

template <class Real>
struct ExactMath {
  __device__ static Real exp2(Real x) { return ::exp2(x); }
  __device__ static Real tanh(Real x) { return ::tanh(x); }
};

// One query head's part in its scores.
template <class Real, class Math>
struct HeadScorer {
  const Scoring<Real>& scoring;
  int shift;
  Real slope;
  uint32_t salt;

  __device__ __forceinline__ HeadScorer(const AttentionProblem& p, const Scoring<Real>& scoring,
                                        const Sequence& s, int head)
      : scoring(scoring),
        shift(s.shift()),
        slope(slope_of<Real>(p, s, head)),
        salt(salt_of(p, s, head)) {}

  // A score before ALiBi. Where there is a softcap, also sets `derivative` to its own.
  __device__ __forceinline__ Real capped(Real product, bool has_cap, Real& derivative) const {
    if (!has_cap) return product * scoring.gain;
    const Real t = Math::tanh(product * scoring.gain);
    derivative = 1 - t * t;
    return t * scoring.cap;
  }

  // Forward and backward must round alike, so the compiler is not left to choose what it fuses.
  __device__ __forceinline__ Real penalised(Real score, int query, int key) const {
    return fma(-slope, Real(abs(query + shift - key)), score);
  }

  __device__ __forceinline__ Real score(Real product, int query, int key, Real& derivative) const {
    return penalised(capped(product, scoring.cap > 0, derivative), query, key);
  }

  // What dropout multiplies a weight by.
  __device__ __forceinline__ Real kept(int query, int key) const {
    return dropout_draw<uint32_t>(salt, query, key) >= scoring.threshold ? scoring.boost : 0;
  }
};

// The running state of one row's softmax. `sum` may be one thread's share of it.
template <class Real, class Math>
struct OnlineSoftmax {
  Real peak = -kInfinity<Real>, sum = 0;

  // What to subtract from scores. A row that has seen no key must not compute -inf - -inf.
  __device__ __forceinline__ Real base() const { return peak == -kInfinity<Real> ? 0 : peak; }

  __device__ __forceinline__ Real weight(Real score, Real factor) const {
    return Math::exp2((score - base()) * factor);
  }

  // The weight of all that another softmax has taken in.
  __device__ __forceinline__ Real weight(RowSoftmax<Real> other, Real factor) const {
    return Math::exp2((other.peak - base()) * factor + other.log_sum);
  }

  // Takes in the largest of some new scores. Returns what earlier sums must be multiplied by.
  __device__ __forceinline__ Real raise(Real highest, Real factor) {
    const Real before = peak;
    peak = fmax(peak, highest);
    const Real correction = weight(before, factor);
    sum *= correction;
    return correction;
  }

  // These two need the whole sum.
  __device__ __forceinline__ Real normaliser() const { return sum == 0 ? 0 : 1 / sum; }
  __device__ __forceinline__ RowSoftmax<Real> result() const { return {peak, log2(sum)}; }
};

}  // namespace torchkeel::gpu
