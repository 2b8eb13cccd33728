// Where in the floating-point range the eigensolver works.
#pragma once

#include "common/linalg/team.h"

namespace torchkeel::linalg {

template <class Real>
struct Range;

// A matrix is scaled until its largest entry is near kPeak = 2^kPeakExponent: as high as leaves
// room for sums of squares, so that small entries keep as much of the range as they can. An entry
// below kTiny counts as zero, since its square would lose digits. Infinity and NaN have the biased
// exponent kNotFinite, the highest of all.
template <>
struct Range<float> {
  using Int = int32_t;
  static constexpr int kFractionBits = 23, kBias = 127, kNotFinite = 255, kPeakExponent = 40;
  static constexpr float kPeak = 0x1p40f, kTiny = 0x1p-50f, kRoundoff = 0x1p-24f;
};

template <>
struct Range<double> {
  using Int = int64_t;
  static constexpr int kFractionBits = 52, kBias = 1023, kNotFinite = 2047, kPeakExponent = 400;
  static constexpr double kPeak = 0x1p400, kTiny = 0x1p-450, kRoundoff = 0x1p-53;
};

// Scaling by a power of two, which is exact. It is applied in two halves, as the whole of it may
// not be a finite number.
template <class Lanes>
class Scaling {
  using Limits = Range<typename Lanes::Real>;
  using Vec = typename Lanes::Vec;
  using Ints = typename Lanes::Ints;

 public:
  // Brings numbers with the biased exponent `from` to about 2^to.
  TK_TEAM Scaling(Ints from, int to) : half_((to + Limits::kBias - from) >> 1) {}

  TK_TEAM Vec apply(Vec x) const { return x * power(half_) * power(half_); }
  TK_TEAM Vec undo(Vec x) const { return x * power(-half_) * power(-half_); }

 private:
  TK_TEAM static Vec power(Ints exponent) { return Lanes::with_exponent(exponent + Limits::kBias); }

  Ints half_;
};

}  // namespace torchkeel::linalg
