// What a query's softmax leaves behind: for the caller, for a merge of splits, and for backward.
#pragma once

#include "common/attention/problem.h"

namespace torchkeel {

// Kernels of 16-bit types fold a peak into the offset of a multiply-add, whose rounding then shows
// in every weight. Up to this peak, in base 2, that is far below the rounding of their type.
inline constexpr float kLargePeak = 1024;

// One query's softmax, in which a score x has the weight exp2((x - peak) * factor - log_sum), with
// Scoring's `factor`. The log-sum-exp is the sum of the two, and so loses `log_sum` beside a large
// peak. A query that sees no key has a peak of -inf.
template <class Real>
struct alignas(2 * sizeof(Real)) RowSoftmax {
  Real peak, log_sum;
};

// Each split's own result, laid out [splits] and then as the log-sum-exp is. Null for one split.
template <class Real>
struct Partials {
  Real* out;
  RowSoftmax<Real>* softmax;

  // How many values `in` needs.
  TK_HOST_INLINE static int64_t count(const AttentionProblem& p, int splits) {
    return splits * p.lse_count() * (p.value_size + 2) + 1;
  }

  TK_HOST_INLINE static Partials in(Real* memory, const AttentionProblem& p, int splits) {
    const int64_t outs = round_up(splits * p.lse_count() * p.value_size, 2);
    return {memory, reinterpret_cast<RowSoftmax<Real>*>(memory + outs)};
  }
};

// What the passes of backward need to know of each query.
template <class Real>
struct alignas(2 * sizeof(Real)) RowStatistics {
  // In base 2, of the scores less the query's entry in `peaks`. It is +inf where the query sees no
  // key, so that its weights come out as 0.
  Real lse;
  Real delta;  // the dot product of the output and its gradient, less the log-sum-exp's gradient
};

// Writes a query's log-sum-exp, and what backward needs of its softmax.
template <class Real>
TK_INLINE void write_softmax(const AttentionProblem& p, Real factor, int64_t index,
                             RowSoftmax<Real> row) {
  static_cast<Real*>(p.lse)[index] = row.peak * (factor * Real(kLn2)) + row.log_sum * Real(kLn2);
  if (p.softmax != nullptr) static_cast<RowSoftmax<Real>*>(p.softmax)[index] = row;
}

// For a query that no tile has.
template <class Real>
TK_INLINE void write_no_softmax(const AttentionProblem& p, int64_t index) {
  write_softmax<Real>(p, 1, index, {-kInfinity<Real>, -kInfinity<Real>});
}

// Writes a query's statistics and its share of a sink's gradient, given the dot product of its
// output and that one's gradient. Its peak is kept apart if it passes `large` in base 2, which is
// what the result says.
template <class Real>
TK_INLINE bool write_statistics(const AttentionProblem& p, const AttentionGradients& g,
                                const Scoring<Real>& scoring, Real large, int64_t index, int head,
                                Real dot) {
  const RowSoftmax<Real> row = static_cast<const RowSoftmax<Real>*>(p.softmax)[index];
  const Real offset = row.peak * scoring.factor;
  const bool sees = row.peak != -kInfinity<Real> || row.log_sum != row.log_sum;
  const bool apart = sees && greater(offset, -offset) > large;
  static_cast<Real*>(g.peaks)[index] = apart ? row.peak : 0;
  const Real delta = g.lse ? dot - static_cast<const Real*>(g.lse)[index] : dot;
  static_cast<RowStatistics<Real>*>(g.statistics)[index] =
      sees ? RowStatistics<Real>{apart ? row.log_sum : offset + row.log_sum, delta}
           : RowStatistics<Real>{kInfinity<Real>, 0};
  if (g.sinks != nullptr) {
    const Real weight = std::exp2((scoring.sink(head) - row.peak) * scoring.factor - row.log_sum);
    static_cast<Real*>(g.sinks)[index] = sees ? -weight * delta : 0;
  }
  return apart;
}

}  // namespace torchkeel
