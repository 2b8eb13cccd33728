// The Primitives of x86-64. A unit sees those that its flags allow.
#pragma once

#include "cpu/primitives.h"

#if defined(__AVX2__)
#include <immintrin.h>
#endif

namespace torchkeel::cpu {

#if defined(__AVX2__)
// AVX2 has a masked store too, but AMD's cores take dozens of cycles over it.
template <class Real>
struct Primitives<avx2::Isa, Real> : GenericPrimitives<avx2::Isa, Real> {
  using Generic = GenericPrimitives<avx2::Isa, Real>;
  using typename Generic::Vec, typename Generic::Bits, typename Generic::Halves,
      typename Generic::Bytes, typename Generic::TwiceHalves, typename Generic::TwiceBytes;

  TK_INLINE static Vec unfused(Vec product) {
    asm("" : "+v"(product));
    return product;
  }

  TK_INLINE static __m256 sqrt(__m256 x) { return _mm256_sqrt_ps(x); }
  TK_INLINE static __m256d sqrt(__m256d x) { return _mm256_sqrt_pd(x); }

  template <class T>
  TK_INLINE static auto load_first(const T* from, int64_t count) {
    if constexpr (sizeof(T) <= 2) {
      return Generic::load_first(from, count);
    } else {
      const __m256i words = _mm256_set1_epi32(count * sizeof(T) / 4);
      const __m256i mask = _mm256_cmpgt_epi32(words, _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7));
      return (Vec)_mm256_maskload_ps((const float*)from, mask);
    }
  }

  TK_INLINE static Bits zero_extend(Halves raw) {
    return (Bits)_mm256_cvtepu16_epi32((__m128i)raw);
  }
  TK_INLINE static Halves sign_extend(Bytes raw) {
    return (Halves)_mm_cvtepi8_epi16(_mm_cvtsi64_si128((int64_t)raw));
  }
  TK_INLINE static TwiceHalves sign_extend_two(TwiceBytes raw) {
    return (TwiceHalves)_mm256_cvtepi8_epi16((__m128i)raw);
  }
  TK_INLINE static Vec from_int8(Bytes raw) {
    return (Vec)_mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_cvtsi64_si128((int64_t)raw)));
  }
  TK_INLINE static Vec from_fp16(Halves raw) { return (Vec)_mm256_cvtph_ps((__m128i)raw); }
  TK_INLINE static Halves to_fp16(Vec value) { return (Halves)_mm256_cvtps_ph((__m256)value, 0); }
};
#endif

#if defined(__AVX512F__)
template <class Isa, class Real>
struct Avx512Primitives : GenericPrimitives<Isa, Real> {
  using Generic = GenericPrimitives<Isa, Real>;
  using typename Generic::Vec, typename Generic::Ints, typename Generic::Bits,
      typename Generic::Halves, typename Generic::Bytes, typename Generic::TwiceHalves,
      typename Generic::TwiceBytes;

  static constexpr bool kHasExp2 = sizeof(Real) == 4;

  // Minimax fits on [0, 1], off by 8e-8, and by 9e-5 where weights are rounded to bf16.
  TK_INLINE static Vec exp2(Vec x) {
    const Vec f = _mm512_reduce_ps(x, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC);
    const Vec slope =
        Isa::kHasPairs
            ? (f * 0.0770670512f + 0.227644981f) * f + 0.695116789f
            : (((f * 0.00186713021f + 0.00901703002f) * f + 0.0557999133f) * f + 0.24016445f) * f +
                  0.693151312f;
    const __mmask16 is_normal = _mm512_cmp_ps_mask(x, _mm512_set1_ps(-126), _CMP_NLT_UQ);
    return _mm512_maskz_scalef_ps(is_normal, slope * f + 1, x);
  }

  TK_INLINE static bool any(Ints holds) {
    return _mm512_test_epi32_mask((__m512i)holds, (__m512i)holds);
  }

  TK_INLINE static Vec unfused(Vec product) {
    asm("" : "+v"(product));
    return product;
  }

  TK_INLINE static __m512 sqrt(__m512 x) { return _mm512_maskz_sqrt_ps(-1, x); }
  TK_INLINE static __m512d sqrt(__m512d x) { return _mm512_maskz_sqrt_pd(-1, x); }

  template <class T>
  TK_INLINE static auto load_first(const T* from, int64_t count) {
    if constexpr (sizeof(T) == 1) {
      return (Bytes)_mm_maskz_loadu_epi8((1u << count) - 1, from);
    } else if constexpr (sizeof(T) == 2) {
      return (Halves)_mm256_maskz_loadu_epi16((1u << count) - 1, from);
    } else {
      return (Vec)_mm512_maskz_loadu_epi32((1u << count * sizeof(T) / 4) - 1, from);
    }
  }

  template <class T, class Raw>
  TK_INLINE static void store_first(T* to, Raw raw, int64_t count) {
    if constexpr (sizeof(T) == 2) {
      _mm256_mask_storeu_epi16(to, (1u << count) - 1, (__m256i)raw);
    } else {
      _mm512_mask_storeu_epi32(to, (1u << count * sizeof(T) / 4) - 1, (__m512i)raw);
    }
  }

  TK_INLINE static Bits zero_extend(Halves raw) {
    return (Bits)_mm512_cvtepu16_epi32((__m256i)raw);
  }
  TK_INLINE static Halves sign_extend(Bytes raw) {
    return (Halves)_mm256_cvtepi8_epi16((__m128i)raw);
  }
  TK_INLINE static TwiceHalves sign_extend_two(TwiceBytes raw) {
    return (TwiceHalves)_mm512_cvtepi8_epi16((__m256i)raw);
  }
  TK_INLINE static Vec from_int8(Bytes raw) {
    return (Vec)_mm512_cvtepi32_ps(_mm512_cvtepi8_epi32((__m128i)raw));
  }
  TK_INLINE static Vec from_fp16(Halves raw) { return (Vec)_mm512_cvtph_ps((__m256i)raw); }
  TK_INLINE static Halves to_fp16(Vec value) { return (Halves)_mm512_cvtps_ph((__m512)value, 0); }

  TK_INLINE static Halves to_bf16(Vec value) {
#if defined(__AVX512BF16__)
    if constexpr (Isa::kHasPairs) return (Halves)_mm512_cvtneps_pbh((__m512)value);
#endif
    return Generic::to_bf16(value);
  }
};

template <class Real>
struct Primitives<avx512::Isa, Real> : Avx512Primitives<avx512::Isa, Real> {};
template <class Real>
struct Primitives<avx512_bf16::Isa, Real> : Avx512Primitives<avx512_bf16::Isa, Real> {};
template <class Real>
struct Primitives<amx::Isa, Real> : Avx512Primitives<amx::Isa, Real> {};
#endif

}  // namespace torchkeel::cpu
