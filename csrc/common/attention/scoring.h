// From the product of a query and a key to a score, and which weights dropout keeps. Scores are
// kept in base 2, which is what hardware exponentiates.
#pragma once

#include <cmath>
#include <limits>

#include "common/attention/problem.h"

namespace torchkeel {

inline constexpr double kLog2E = 1.4426950408889634, kLn2 = 0.6931471805599453;

template <class Real>
inline constexpr Real kInfinity = __builtin_huge_val();
template <class Real>
inline constexpr Real kNan = __builtin_nanf("");

// Kernels of 16-bit types fold a peak into the offset of a multiply-add, whose rounding then shows
// in every weight. Up to this peak, in base 2, that is far below the rounding of their type.
inline constexpr float kLargePeak = 1024;

template <class Real>
struct Scoring {
  // A score is cap * tanh(gain * product), or gain * product if `cap` is 0, less ALiBi's penalty.
  // The softmax multiplies scores by `factor` at no cost. So unless `adjusts`, that holds the
  // scale, and scores are the products themselves.
  Real gain, cap, factor;
  bool adjusts;
  Real scale;          // of the gradients of q and k
  Real boost;          // of a weight that dropout keeps
  uint32_t threshold;  // 0 without dropout

  explicit Scoring(const AttentionProblem& p)
      : scale(p.scale), boost(1 / (1 - p.dropout)), threshold(p.dropout * 0x1p32) {
    constexpr double kLeast = std::numeric_limits<Real>::min(),
                     kMost = std::numeric_limits<Real>::max();
    // Under a wider cap, ordinary scores would underflow on their way into tanh. It changes none
    // of them.
    const bool caps =
        p.softcap > 0 && p.softcap < kMost * 0x1p-28 && std::fabs(p.scale / p.softcap) >= kLeast;
    const double slope = caps ? p.scale / p.softcap : p.scale * kLog2E;
    cap = caps ? greater(p.softcap * kLog2E, kLeast) : 0;
    adjusts = caps || p.slopes != nullptr || slope < 0x1p-60;
    gain = adjusts ? clamped(slope, -kMost, kMost) : 1;
    factor = adjusts ? 1 : slope;
  }

  TK_INLINE bool is_plain() const { return !adjusts && threshold == 0; }
};

// ALiBi's slope, in base 2.
template <class Real>
TK_INLINE Real slope_of(const AttentionProblem& p, const Sequence& s, int head) {
  if (p.slopes == nullptr || s.index < 0) return 0;
  return p.slopes[s.index * p.slopes_item + head * p.slopes_head] * Real(kLog2E);
}

// A bijection in which each input bit flips about half of the output's. Word may be a vector.
template <class Word>
TK_INLINE Word scrambled(Word x) {
  x = (x ^ x >> 16) * 0x85ebca6bu;
  x = (x ^ x >> 13) * 0xc2b2ae35u;
  return x ^ x >> 16;
}

TK_INLINE uint32_t salt_of(const AttentionProblem& p, const Sequence& s, int head) {
  if (p.seed == nullptr) return 0;
  const uint64_t seed = *p.seed;
  return scrambled(scrambled(uint32_t(seed) + s.index) ^ scrambled(uint32_t(seed >> 32) - head));
}

// Dropout keeps a weight where this is at least the threshold. It depends on positions alone, so
// every tiling, pass and device draws the same mask from one seed.
template <class Word>
TK_INLINE Word dropout_draw(Word salt, Word query, Word key) {
  return scrambled(scrambled(query * 0x2545f491u ^ salt) ^ key * 0x9e3779b9u);
}

// Writes a query's log-sum-exp, and what backward needs of its softmax.
template <class Real>
TK_INLINE void write_softmax(const AttentionProblem& p, Real factor, int64_t index,
                             RowSoftmax<Real> row) {
  static_cast<Real*>(p.lse)[index] = (row.peak * factor + row.log_sum) * Real(kLn2);
  if (p.softmax != nullptr) static_cast<RowSoftmax<Real>*>(p.softmax)[index] = row;
}

// Writes a query's statistics, given the dot product of its output and that one's gradient. Its
// peak is kept apart if it passes `large` in base 2, which is what the result says.
template <class Real>
TK_INLINE bool write_statistics(const AttentionProblem& p, const AttentionGradients& g, Real factor,
                                Real large, int64_t index, Real dot) {
  const RowSoftmax<Real> row = static_cast<const RowSoftmax<Real>*>(p.softmax)[index];
  const Real offset = row.peak * factor;
  const bool sees = row.peak != -kInfinity<Real> || row.log_sum != row.log_sum;
  const bool apart = sees && greater(offset, -offset) > large;
  static_cast<Real*>(g.peaks)[index] = apart ? row.peak : 0;
  static_cast<RowStatistics<Real>*>(g.statistics)[index] =
      sees ? RowStatistics<Real>{apart ? row.log_sum : offset + row.log_sum,
                                 g.lse ? dot - static_cast<const Real*>(g.lse)[index] : dot}
           : RowStatistics<Real>{kInfinity<Real>, 0};
  return apart;
}

}  // namespace torchkeel
