// The kernel for CPUs. It is in EACH_CPU, so it is compiled once for each instruction set.
#include <keel/cpu.h>

#include <algorithm>
#include <cstring>
#include <limits>

#if defined(__F16C__)
#include <immintrin.h>
#endif

#include "swiglu.h"

namespace {

// 2 to the power of the whole number in the lowest bits of `shifted`.
template <class Wide, class Bits>
Wide power_of_two(Wide shifted) {
  using Limits = std::numeric_limits<Wide>;
  Bits bits;
  std::memcpy(&bits, &shifted, sizeof bits);
  bits = (bits + Limits::max_exponent - 1) << (Limits::digits - 1);
  std::memcpy(&shifted, &bits, sizeof bits);
  return shifted;
}

// A call of std::exp would keep the loop from becoming vector code.
template <class Wide>
[[gnu::always_inline]] inline Wide exp_of(Wide x) {
  using Limits = std::numeric_limits<Wide>;
  using Bits = std::conditional_t<sizeof(Wide) == 4, uint32_t, uint64_t>;
  // Adding this rounds to a whole number.
  constexpr Wide kShift = Bits{3} << (Limits::digits - 2);
  // The first part of ln 2 has so few bits that its product with n is exact.
  constexpr Wide kLn2 = 0.693145751953125, kLn2Rest = 1.42860682030941723212e-6;
  // Above, it overflows to infinity. Below, it is nothing beside the 1 that it is added to.
  x = std::min(std::max(x, Wide(-60)), Wide(Limits::max_exponent * 0.6932));
  const Wide shifted = x * Wide(1.4426950408889634) + kShift, n = shifted - kShift;
  const Wide rest = x - n * kLn2 - n * kLn2Rest;
  constexpr int kTerms = sizeof(Wide) == 4 ? 7 : 13;
  int64_t factorial = kTerms == 7 ? 5040 : 6227020800;
  Wide series = Wide(1) / factorial;
#pragma GCC unroll 13
  for (int term = kTerms; term > 0; --term) {
    factorial /= term;
    series = series * rest + Wide(1) / factorial;
  }
  return 2 * series * power_of_two<Wide, Bits>(shifted - 1);
}

template <class T>
void plain_loop(const T* gate, const T* up, T* out, int64_t count) {
  for (int64_t i = 0; i < count; ++i) {
    const Sum<T> x = gate[i];
    out[i] = T(x / (1 + exp_of(-x)) * Sum<T>(up[i]));
  }
}

}  // namespace

template <class Cpu, class T>
void swiglu_cpu(const T* gate, const T* up, T* out, int64_t count) {
  int64_t done = 0;
#if defined(__F16C__)
  // The compiler converts Half one at a time, so a block is converted by hand.
  if constexpr (std::is_same_v<T, Half>) {
    constexpr int kBlock = 256;
    alignas(64) float a[kBlock], b[kBlock], c[kBlock];
    for (; done + kBlock <= count; done += kBlock) {
      for (int i = 0; i < kBlock; i += 8) {
        _mm256_store_ps(a + i, _mm256_cvtph_ps(_mm_loadu_si128((const __m128i*)(gate + done + i))));
        _mm256_store_ps(b + i, _mm256_cvtph_ps(_mm_loadu_si128((const __m128i*)(up + done + i))));
      }
      plain_loop(a, b, c, kBlock);
      for (int i = 0; i < kBlock; i += 8) {
        _mm_storeu_si128((__m128i*)(out + done + i), _mm256_cvtps_ph(_mm256_load_ps(c + i), 0));
      }
    }
  }
#endif
  plain_loop(gate + done, up + done, out + done, count - done);
}

using keel::cpu::This;
template void swiglu_cpu<This>(const Half*, const Half*, Half*, int64_t);
template void swiglu_cpu<This>(const BFloat16*, const BFloat16*, BFloat16*, int64_t);
template void swiglu_cpu<This>(const float*, const float*, float*, int64_t);
template void swiglu_cpu<This>(const double*, const double*, double*, int64_t);
