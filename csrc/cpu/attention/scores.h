// The Math of common/attention/scores.h for a vector, and the exponentials of its softmax.
#pragma once

#include "common/attention/scores.h"
#include "cpu/simd.h"

namespace torchkeel::cpu {

template <class Isa, class Real_>
struct VectorMath {
  using Real = Real_;
  using S = Simd<Isa, Real>;
  using Vec = typename S::Vec;
  using Ints = typename S::Ints;
  using Words = typename VectorOf<uint32_t, S::kLanes>::Type;

  using Value = Vec;
  using Index = Ints;

  template <class Vector, class Element>
  TK_INLINE static void set(Vector& vector, int lane, Element value) {
    vector[lane] = value;
  }

  TK_INLINE static Vec fma(Vec a, Vec b, Vec c) { return a * b + c; }
  TK_INLINE static Words word(Ints x) { return __builtin_convertvector(x, Words); }
  TK_INLINE static Vec magnitude(Ints x) { return __builtin_convertvector(x < 0 ? -x : x, Vec); }

  template <class Condition>
  TK_INLINE static Vec where(Condition holds, Real value) {
    return __builtin_convertvector(holds, Ints) ? S::all(value) : Vec{};
  }

  TK_INLINE static Vec max(Vec a, Vec b) { return a > b ? a : b; }

  // A softmax keeps its peak until a score passes it by this much, in base 2. Weights may then
  // exceed 1, which does no harm, and sums are seldom rescaled.
  static constexpr Real kSlack = 8;

  // What a softmax subtracts from products. Doing so before they are scaled keeps the peak's own
  // weight at 1, however large it is.
  TK_INLINE static Vec base(Vec peak) { return peak == -kInfinity<Real> ? Vec{} : peak; }

  // For x up to about kSlack. Gives 0 for -inf and in place of a subnormal, and keeps a NaN.
  TK_INLINE static Vec exp2(Vec x) {
    if constexpr (S::kHasExp2) {
      return S::exp2(x);
    } else {
      Vec whole;
      const Vec rest = exp2_parts(x, whole);
      return whole * rest + whole;
    }
  }

  TK_INLINE static Vec tanh(Vec x) {
    Vec whole;
    const Vec rest = exp2_parts((x < 0 ? x : -x) * Real(2 * kLog2E), whole);
    const Vec less_one = whole * rest + (whole - 1), t = less_one / (less_one + 2);
    return x < 0 ? t : -t;
  }

 private:
  // 2^x = whole * (1 + rest), where `whole` is a power of two. Returns `rest`.
  TK_INLINE static Vec exp2_parts(Vec x, Vec& whole) {
    constexpr bool kDouble = sizeof(Real) == 8;
    constexpr int kBias = kDouble ? 1023 : 127, kFraction = kDouble ? 52 : 23;
    // Terms of the Taylor series, for an error near the type's rounding.
    constexpr int kTerms = kDouble ? 13 : 6;
    // Adding this rounds x to a whole number, which is left, biased, in the lowest bits.
    constexpr Real kRounder = Real(int64_t{3} << (kFraction - 1)) + kBias;
    x = max(S::all(-kBias), x);
    const Vec rounded = x + kRounder, fraction = x - (rounded - kRounder);
    whole = (Vec)((typename S::Bits)rounded << kFraction);
    return series<1, kTerms>(fraction) * fraction;
  }

  static constexpr double coefficient(int n) { return n == 0 ? 1 : coefficient(n - 1) * kLn2 / n; }

  template <int kTerm, int kLast>
  TK_INLINE static Vec series(Vec x) {
    constexpr Real kCoefficient = coefficient(kTerm);
    if constexpr (kTerm == kLast) {
      return S::all(kCoefficient);
    } else {
      return series<kTerm + 1, kLast>(x) * x + kCoefficient;
    }
  }
};

}  // namespace torchkeel::cpu
