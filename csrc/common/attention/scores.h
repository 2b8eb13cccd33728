// The one definition of all that changes a score or its weight: the scale, softcap, ALiBi, sinks
// and dropout. Kernels bring their own loops, and a Math that says what a value is: a number, or a
// vector of them. A bias is added after these changes, by the kernel that has fetched it.
//
// Scores are kept in base 2, which is what hardware exponentiates. With a bias they stay natural,
// because models hide keys with their type's lowest number, which would overflow.
#pragma once

#include <cmath>
#include <limits>

#include "common/attention/blocks.h"
#include "common/attention/features.h"
#include "common/attention/masks.h"

namespace torchkeel {

inline constexpr double kLog2E = 1.4426950408889634, kLn2 = 0.6931471805599453;

template <class Real>
inline constexpr Real kInfinity = __builtin_huge_val();
template <class Real>
inline constexpr Real kNan = __builtin_nanf("");
template <class Real>
inline constexpr Real kLargest = std::numeric_limits<Real>::max();

// As the caller gave them.
struct ScoreOptions {
  HostDouble scale, softcap, dropout;
  const float* slopes;
  int64_t slopes_item, slopes_head;
  const int64_t* seed;
  Pairs bias;
  DType bias_dtype;
  const void* sinks;  // [heads], of the accumulator's type
};

// The same, as a kernel that sums in Real needs them.
template <class Real>
struct Scoring {
  Features changes;
  // The softmax multiplies scores by `factor` at no cost. So without kGain that holds the scale,
  // and scores are the products themselves.
  Real gain, factor;
  Real scale;  // of the gradients of q and k
  Real unit;   // what a natural logit of 1 adds to a score
  Real cap;
  Real boost;  // of a weight that dropout keeps
  uint32_t threshold;
  ScoreOptions given;

  TK_HOST_INLINE explicit Scoring(const ScoreOptions& o)
      : scale(o.scale), boost(1 / (1 - o.dropout)), threshold(o.dropout * 0x1p32), given(o) {
    constexpr double kLeast = std::numeric_limits<Real>::min(), kMost = kLargest<Real>;
    // Under a wider cap, ordinary scores would underflow on their way into tanh. It changes none
    // of them.
    const bool caps =
        o.softcap > 0 && o.softcap < kMost * 0x1p-28 && std::fabs(o.scale / o.softcap) >= kLeast;
    const double base = o.bias ? 1 : kLog2E, slope = caps ? o.scale / o.softcap : o.scale * base;
    cap = caps ? greater(o.softcap * base, kLeast) : 0;
    changes = (caps ? feature::kSoftcap : 0u) | (o.slopes ? feature::kAlibi : 0u) |
              (o.bias ? feature::kBias : 0u);
    if (changes != 0 || slope < 0x1p-60) changes |= feature::kGain;
    if (threshold > 0) changes |= feature::kDropout;
    gain = clamped(slope, -kMost, kMost), factor = has(feature::kGain) ? kLog2E / base : slope;
    unit = has(feature::kGain) ? base : 1 / o.scale;
  }

  // The score of a head's sink. A softmax starts as if it had seen this score alone.
  TK_INLINE Real sink(int head) const {
    if (given.sinks == nullptr) return -kInfinity<Real>;
    return lesser(static_cast<const Real*>(given.sinks)[head] * unit, kLargest<Real>);
  }

  TK_INLINE Real sink(const Work& w, int head) const {
    return w.s.index >= 0 && w.split == 0 ? sink(head) : -kInfinity<Real>;
  }

  TK_INLINE bool has(Features any) const { return (changes & any) != 0; }
  TK_INLINE bool is_plain() const { return changes == 0; }
};

// A bijection in which each input bit flips about half of the output's. Word may be a vector.
template <class Word>
TK_INLINE Word scrambled(Word x) {
  x = (x ^ x >> 16) * 0x85ebca6bu;
  x = (x ^ x >> 13) * 0xc2b2ae35u;
  return x ^ x >> 16;
}

// What a query head adds to its scores. In a vector, each lane may be of another head.
template <class Math>
struct Scorer {
  using Real = typename Math::Real;
  using Value = typename Math::Value;
  using Index = typename Math::Index;

  // Positions in the sequence.
  struct Pair {
    Index query, key;
  };

  Value slope;
  Index salt;  // of the queries
  uint32_t key_salt;
  int shift;

  TK_DEVICE void set(const Scoring<Real>& scoring, const Sequence& s, int head, int lane = 0) {
    const ScoreOptions& o = scoring.given;
    shift = s.shift();
    const bool tilts = o.slopes != nullptr && s.index >= 0;
    Math::set(slope, lane,
              tilts ? o.slopes[s.index * o.slopes_item + head * o.slopes_head] * scoring.unit : 0);
    const uint64_t seed = o.seed != nullptr ? *o.seed : 0;
    key_salt = scrambled(uint32_t(seed) + s.index) ^ uint32_t(seed >> 32);
    Math::set(salt, lane, scrambled(key_salt - head));
  }

  // Calls `f` with each change in turn. `change(scorer, x, pair, gradient)` gives the new x, and
  // multiplies `gradient` by its derivative, less the scale.
  //
  // Forward and backward must round alike. So each change ends in a sum, which leaves the compiler
  // no product to fuse with whatever follows.
  template <class F>
  TK_DEVICE static void for_each_change(const Scoring<Real>& scoring, F f) {
    if (!scoring.has(feature::kGain)) return;
    f([&](const Scorer&, Value x, Pair, Value&) TK_INLINE_LAMBDA { return x * scoring.gain + 0; });
    if (scoring.has(feature::kSoftcap)) {
      f([&](const Scorer&, Value x, Pair, Value& gradient) TK_INLINE_LAMBDA {
        const Value t = Math::tanh(x);
        gradient *= 1 - t * t;
        return t * scoring.cap + 0;
      });
    }
    if (scoring.has(feature::kAlibi)) {
      f([](const Scorer& head, Value x, Pair pair, Value&) TK_INLINE_LAMBDA {
        return Math::fma(-head.slope, Math::magnitude(pair.query + head.shift - pair.key), x);
      });
    }
  }

  TK_DEVICE Value score(const Scoring<Real>& scoring, Value x, Pair pair, Value& gradient) const {
    for_each_change(scoring,
                    [&](auto change) TK_INLINE_LAMBDA { x = change(*this, x, pair, gradient); });
    return x;
  }

  // For dropout, each query of each head draws an odd number, and so does each key. These depend on
  // positions alone, so every tiling, pass and device finds the same mask from one seed.
  TK_DEVICE auto draw_for_query(Index query) const {
    return scrambled(Math::word(query) * 0x2545f491u ^ Math::word(salt)) | 1u;
  }

  TK_DEVICE auto draw_for_key(Index key) const {
    return scrambled(Math::word(key) * 0x9e3779b9u ^ key_salt) | 1u;
  }

  // Multiplying by an odd number is a bijection, so the products in any one row or column are as
  // independent as the draws are. And a pair costs a single multiplication.
  template <class Word>
  TK_DEVICE static auto keeps(const Scoring<Real>& scoring, Word one_draw, Word other) {
    return one_draw * other >= scoring.threshold;
  }

  // What dropout multiplies a weight by.
  TK_DEVICE Value kept(const Scoring<Real>& scoring, Pair pair) const {
    return Math::where(keeps(scoring, draw_for_query(pair.query), draw_for_key(pair.key)),
                       scoring.boost);
  }
};

}  // namespace torchkeel
