// The arithmetic on one score, and on one row's softmax, that all GPU kernels share.
#pragma once

#include "common/attention/tiling.h"
#include "gpu/convert.cuh"
#include "gpu/launch.cuh"

namespace torchkeel::gpu {

// The Math of common/attention/scores.h for one number.
template <class Real_>
struct ExactMath {
  using Real = Real_;
  using Value = Real;
  using Index = int;

  template <class To, class From>
  TK_DEVICE static void set(To& to, int, From value) {
    to = value;
  }

  TK_DEVICE static Real exp2(Real x) { return ::exp2(x); }
  TK_DEVICE static Real tanh(Real x) { return ::tanh(x); }
  TK_DEVICE static Real fma(Real a, Real b, Real c) { return ::fma(a, b, c); }
  TK_DEVICE static Real magnitude(int x) { return abs(x); }
  TK_DEVICE static uint32_t word(int x) { return x; }
  TK_DEVICE static Real where(bool holds, Real value) { return holds ? value : 0; }
};

template <class Math>
TK_DEVICE Scorer<Math> scorer_of(const Scoring<typename Math::Real>& scoring, const Sequence& s,
                                 int head) {
  Scorer<Math> scorer;
  scorer.set(scoring, s, head);
  return scorer;
}

// A pair's score, from its product. `gradient` is as for Scorer::score.
template <class Math, class Real>
TK_DEVICE Real score_of(const Scoring<Real>& scoring, const Scorer<Math>& scorer, const Sequence& s,
                        int head, typename Scorer<Math>::Pair pair, Real x, Real& gradient) {
  x = scorer.score(scoring, x, pair, gradient);
  if (!scoring.has(feature::kBias)) return x;
  const ScoreOptions& o = scoring.given;
  return x + load_as<Real>(o.bias_dtype, o.bias.at(s.index, head, pair.query, pair.key), 0);
}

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
