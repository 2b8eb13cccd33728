// Widens numbers of 8 bits in registers. Both types of 16 bits hold each of them exactly.
#pragma once

#include "common/bytes.h"
#include "cuda/ampere.cuh"

namespace torchkeel::cuda {

__device__ __forceinline__ __half2 as_halves(uint32_t bits) {
  return bytes::same_bits<__half2>(bits);
}

// Two bytes of a word, as a pair of fp16.
template <class Stored, int kLow, int kHigh>
__device__ __forceinline__ uint32_t halves_of(uint32_t word) {
  using bytes::same_bits;
  if constexpr (std::is_same_v<Stored, int8_t>) {
    // From 1024 on, an fp16 counts in ones.
    const uint32_t raised = __byte_perm(word ^ 0x80808080, 0x64, 0x4040 | kLow | kHigh << 8);
    return same_bits<uint32_t>(__hsub2(as_halves(raised), __float2half2_rn(1024 + 128)));
  }
  uint32_t upper = __byte_perm(word, 0, 0x0404 | kLow << 4 | kHigh << 12);
  if constexpr (std::is_same_v<Stored, e4m3>) {
#if __CUDA_ARCH__ >= 890
    const uint16_t two =
        kHigh == kLow + 1 ? word >> 8 * kLow : __byte_perm(word, 0, 0x3120) >> 16 * kLow;
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(upper) : "h"(two));
#else
    // Only a NaN's seven bits carry into the top bit of the exponent.
    const uint32_t size = (upper & 0x7f007f00) >> 1, of_nan = (size + 0x00800080) & 0x40004000;
    upper = same_bits<uint32_t>(
        __hmul2(as_halves(size | of_nan | (upper & 0x80008000)), __float2half2_rn(256)));
#endif
  }
  return upper;
}

// The same, as a pair of T.
template <class T, class Stored, int kLow, int kHigh>
__device__ __forceinline__ uint32_t pair_of(uint32_t word) {
  const uint32_t halves = halves_of<Stored, kLow, kHigh>(word);
  if constexpr (std::is_same_v<T, fp16>) return halves;
  const float2 wide = __half22float2(as_halves(halves));
  return pack_pair<T>(wide.x, wide.y);
}

// Eight bytes, as eight of T.
template <class T, class Stored>
__device__ __forceinline__ uint4 widened(uint32_t first, uint32_t second) {
  return {pair_of<T, Stored, 0, 1>(first), pair_of<T, Stored, 2, 3>(first),
          pair_of<T, Stored, 0, 1>(second), pair_of<T, Stored, 2, 3>(second)};
}

// The reverse, for four of T. From sm_89 on.
template <class T>
__device__ __forceinline__ uint32_t narrowed_to_e4m3(uint32_t first, uint32_t second) {
  uint32_t four;
  asm("{.reg .b16 a, b; cvt.rn.satfinite.e4m3x2.f32 a, %2, %1;"
      "cvt.rn.satfinite.e4m3x2.f32 b, %4, %3; mov.b32 %0, {a, b};}"
      : "=r"(four)
      : "f"(half_of<T>(first, false)), "f"(half_of<T>(first, true)), "f"(half_of<T>(second, false)),
        "f"(half_of<T>(second, true)));
  return four;
}

// `with_byte_type` for kernels, whose type is never kNone.
template <class F>
__device__ __forceinline__ void with_stored(ByteType type, F f) {
  type == ByteType::kE4m3 ? f(e4m3{}) : type == ByteType::kE5m2 ? f(e5m2{}) : f(int8_t{});
}

}  // namespace torchkeel::cuda
