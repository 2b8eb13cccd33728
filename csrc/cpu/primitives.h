// The operations on a vector whose generic form may compile badly: conversions, partial loads and
// stores, and the like. An instruction set replaces some of them by specialising Primitives.
#pragma once

#include <cstring>

#include "common/bytes.h"
#include "cpu/arch/isas.h"

namespace torchkeel::cpu {

// GCC drops the attribute from a typedef that is used within the template that declares it.
template <class T, int kLanes>
struct VectorOf {
  typedef T Type __attribute__((vector_size(sizeof(T) * kLanes)));
};

template <class Isa, class Real>
struct GenericPrimitives {
  static constexpr int kBytes = Isa::kBytes;
  static constexpr int kLanes = kBytes / sizeof(Real);

  using Int = std::conditional_t<sizeof(Real) == 4, int32_t, int64_t>;
  using Vec = typename VectorOf<Real, kLanes>::Type;
  using Ints = typename VectorOf<Int, kLanes>::Type;
  using Bits = typename VectorOf<std::make_unsigned_t<Int>, kLanes>::Type;
  using Halves = typename VectorOf<uint16_t, kLanes>::Type;
  using Bytes = typename VectorOf<int8_t, kLanes>::Type;
  using TwiceHalves = typename VectorOf<uint16_t, 2 * kLanes>::Type;
  using TwiceBytes = typename VectorOf<int8_t, 2 * kLanes>::Type;

  // kLanes values of T, as they lie in memory.
  template <class T>
  using Raw =
      std::conditional_t<sizeof(T) == 1, Bytes, std::conditional_t<sizeof(T) == 2, Halves, Vec>>;

  // Whether there is an `exp2`, with the meaning that attention/scores.h gives it.
  static constexpr bool kHasExp2 = false;

  // Whether a comparison holds in any lane.
  TK_INLINE static bool any(Ints holds) {
    const Ints none = {};
    return std::memcmp(&holds, &none, sizeof(none)) != 0;
  }

  // A product that the compiler can't fuse with a sum.
  TK_INLINE static Vec unfused(Vec product) {
#if defined(__FP_FAST_FMA) || defined(__clang__)
    asm("" : "+m"(product));
#endif
    return product;
  }

  TK_INLINE static Vec sqrt(Vec x) {
    for (int i = 0; i < kLanes; ++i) {
      x[i] = sizeof(Real) == 4 ? __builtin_sqrtf(x[i]) : __builtin_sqrt(x[i]);
    }
    return x;
  }

  // Both are for a `count` between 0 and kLanes, and touch no memory past it.
  template <class T>
  TK_INLINE static Raw<T> load_first(const T* from, int64_t count) {
    T padded[kLanes] = {};
    for (int i = 0; i < kLanes; ++i) {
      if (i < count) padded[i] = from[i];
    }
    Raw<T> raw;
    std::memcpy(&raw, padded, sizeof(raw));
    return raw;
  }

  template <class T>
  TK_INLINE static void store_first(T* to, Raw<T> raw, int64_t count) {
    T all[kLanes];
    std::memcpy(all, &raw, sizeof(raw));
    for (int i = 0; i < kLanes; ++i) {
      if (i < count) to[i] = all[i];
    }
  }

  TK_INLINE static Bits zero_extend(Halves raw) { return __builtin_convertvector(raw, Bits); }

  TK_INLINE static Halves sign_extend(Bytes raw) { return __builtin_convertvector(raw, Halves); }

  TK_INLINE static TwiceHalves sign_extend_two(TwiceBytes raw) {
    return __builtin_convertvector(raw, TwiceHalves);
  }

  TK_INLINE static Vec from_int8(Bytes raw) {
    return __builtin_convertvector(__builtin_convertvector(raw, Ints), Vec);
  }

  TK_INLINE static Vec from_fp16(Halves raw) {
    const Bits bits = zero_extend(raw);
    const Ints magnitude = (Ints)(bits & 0x7fff);
    const Ints normal = (magnitude << 13) + kExponentGap;
    const Ints tiny = (Ints)(__builtin_convertvector(magnitude, Vec) * Real(0x1p-24));
    const Ints result = magnitude < 0x400     ? tiny
                        : magnitude >= 0x7c00 ? normal + kExponentGap
                                              : normal;
    return (Vec)((Bits)result | (bits & 0x8000) << 16);
  }

  // Both round to the nearest value, and ties to even.
  TK_INLINE static Halves to_bf16(Vec value) {
    const Bits bits = (Bits)value;
    const Bits rounded = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    return __builtin_convertvector(value == value ? rounded : Bits{} + 0x7fc0, Halves);
  }

  TK_INLINE static Halves to_fp16(Vec value) {
    const Ints magnitude = (Ints)((Bits)value & 0x7fffffff);
    // Adding 0.5 leaves a subnormal half's bits, already rounded, at the bottom of the float.
    const Ints tiny = (Ints)((Vec)magnitude + Real(0.5)) - 0x3f000000;
    const Ints normal = (magnitude - kExponentGap + 0xfff + (magnitude >> 13 & 1)) >> 13;
    const Ints huge = magnitude > 0x7f800000 ? Ints{} + 0x7e00 : Ints{} + 0x7c00;
    const Ints result = magnitude < 0x38800000 ? tiny : magnitude < 0x47800000 ? normal : huge;
    return __builtin_convertvector((Bits)result | ((Bits)value >> 16 & 0x8000), Halves);
  }

  // The difference between the exponent biases of float and fp16, in a float's exponent field.
  static constexpr Int kExponentGap = (127 - 15) << 23;
};

template <class Isa, class Real>
struct Primitives : GenericPrimitives<Isa, Real> {};

}  // namespace torchkeel::cpu
