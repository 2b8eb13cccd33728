// From the product of a query and a key to a score, and which weights dropout keeps. Scores are
// kept in base 2, which is what hardware exponentiates.
#pragma once

#include "common/attention/problem.h"

namespace torchkeel {

inline constexpr double kLog2E = 1.4426950408889634, kLn2 = 0.6931471805599453;

template <class Real>
inline constexpr Real kInfinity = __builtin_huge_val();

template <class Real>
struct Scoring {
  // Where `adjusts`, a score is cap * tanh(gain * product), or gain * product if `cap` is 0, less
  // ALiBi's penalty. Elsewhere products are left as they are, and the softmax multiplies by
  // `factor` at no cost.
  Real gain, cap, factor;
  bool adjusts;
  Real scale;          // of the gradients of q and k
  Real boost;          // of a weight that dropout keeps
  uint32_t threshold;  // 0 without dropout

  explicit Scoring(const AttentionProblem& p)
      : gain(p.softcap > 0 ? p.scale / p.softcap : p.scale * kLog2E),
        cap(p.softcap > 0 ? p.softcap * kLog2E : 0),
        scale(p.scale),
        boost(1 / (1 - p.dropout)),
        threshold(p.dropout * 0x1p32) {
    adjusts = cap > 0 || p.slopes != nullptr || !(gain > 0);
    factor = adjusts ? 1 : gain;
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

template <class Real>
TK_INLINE RowStatistics<Real> statistics_of(const AttentionProblem& p, const AttentionGradients& g,
                                            int64_t index, Real dot) {
  const Real lse = static_cast<const Real*>(p.lse)[index];
  if (lse == -kInfinity<Real>) return {kInfinity<Real>, 0};
  return {lse * Real(kLog2E), g.lse ? dot - static_cast<const Real*>(g.lse)[index] : dot};
}

}  // namespace torchkeel
