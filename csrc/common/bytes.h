// The types of 8 bits, in which caches and weights are stored. Nothing is computed in them: a
// kernel widens what it loads, and a value is what is stored times a scale.
#pragma once

#include "common/math.h"

namespace torchkeel {

inline constexpr const char* kBytesFamily = "eight_bits";

// e4m3 has no infinity, and its NaN has all of the lower seven bits set. e5m2 is half of an fp16.
struct e4m3 {
  uint8_t bits;
};
struct e5m2 {
  uint8_t bits;
};

enum class ByteType { kNone, kE4m3, kE5m2, kInt8 };

// Calls `f` with a value of the type that `type` stands for, if it stands for one.
template <class F>
TK_HOST_INLINE void with_byte_type(ByteType type, F&& f) {
  switch (type) {
    case ByteType::kE4m3:
      return f(e4m3{});
    case ByteType::kE5m2:
      return f(e5m2{});
    case ByteType::kInt8:
      return f(int8_t{});
    case ByteType::kNone:
      break;
  }
}

namespace bytes {

template <class To, class From>
TK_INLINE To same_bits(From from) {
  To to;
  __builtin_memcpy(&to, &from, sizeof(to));
  return to;
}

// Rounds a small number to an integer, and ties to even. It gives the lowest 8 bits.
TK_INLINE uint8_t rounded(float x) { return same_bits<uint32_t>(x + 0x1.8p23f); }

// How one of the two floating-point types lies beside a float.
struct Format {
  int dropped;   // bits of the mantissa
  uint32_t gap;  // between the exponents' biases, in a float's exponent field
  float least, normal, largest;

  TK_INLINE static Format of(ByteType type) {
    return type == ByteType::kE4m3 ? Format{20, 120u << 23, 0x1p-9f, 0x1p-6f, 448}
                                   : Format{21, 112u << 23, 0x1p-16f, 0x1p-14f, 57344};
  }
};

}  // namespace bytes

TK_INLINE float stored_value(ByteType type, uint8_t bits) {
  using namespace bytes;
  if (type == ByteType::kInt8) return int8_t(bits);
  const Format f = Format::of(type);
  const uint32_t code = bits & 0x7f, wide = (code << f.dropped) + f.gap;
  float value = same_bits<float>(wide);
  if (value < f.normal) value = code * f.least;
  if (value > f.largest) value = same_bits<float>(wide | 0x7f800000);
  return bits & 0x80 ? -value : value;
}

// The nearest to `value / scale` of what the type can store. All that is too large saturates, an
// infinity too. A NaN stays one, but for int8, where it becomes 0.
TK_INLINE uint8_t quantised(ByteType type, float value, float scale) {
  using namespace bytes;
  const float x = value == 0 ? value : value / scale;
  if (x != x) return type == ByteType::kInt8 ? 0 : 0x7f;
  if (type == ByteType::kInt8) return rounded(clamped(x, -128.0f, 127.0f));
  const Format f = Format::of(type);
  const uint32_t sign = same_bits<uint32_t>(x) >> 24 & 0x80;
  const float size = lesser(sign ? -x : x, f.largest);
  if (size < f.normal) return sign | rounded(size / f.least);
  const uint32_t wide = same_bits<uint32_t>(size) - f.gap;
  return sign | (wide + (1 << (f.dropped - 1)) - 1 + (wide >> f.dropped & 1)) >> f.dropped;
}

}  // namespace torchkeel
