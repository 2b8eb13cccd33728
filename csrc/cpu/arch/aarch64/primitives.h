// The Primitives of aarch64.
#pragma once

#include <arm_neon.h>

#include "cpu/arch/aarch64/tile.h"

namespace torchkeel::cpu {

template <class Isa, class Real>
struct NeonPrimitives : GenericPrimitives<Isa, Real>, NeonTile<Isa, Real> {
  using Generic = GenericPrimitives<Isa, Real>;
  using typename Generic::Vec, typename Generic::Ints, typename Generic::Bits,
      typename Generic::Halves, typename Generic::Bytes;

  TK_INLINE static bool any(Ints holds) { return vmaxvq_u32((uint32x4_t)holds); }

  TK_INLINE static Vec unfused(Vec product) {
    asm("" : "+w"(product));
    return product;
  }

  TK_INLINE static Vec sqrt(Vec x) {
    if constexpr (sizeof(Real) == 4) {
      return (Vec)vsqrtq_f32((float32x4_t)x);
    } else {
      return (Vec)vsqrtq_f64((float64x2_t)x);
    }
  }

  TK_INLINE static Bits zero_extend(Halves raw) { return (Bits)vmovl_u16((uint16x4_t)raw); }
  TK_INLINE static Halves sign_extend(Bytes raw) {
    return (Halves)vget_low_s16(vmovl_s8((int8x8_t)vdup_n_s32((int32_t)raw)));
  }
  TK_INLINE static Vec from_int8(Bytes raw) {
    return (Vec)vcvtq_f32_s32(vmovl_s16((int16x4_t)sign_extend(raw)));
  }
  TK_INLINE static Vec from_fp16(Halves raw) { return (Vec)vcvt_f32_f16((float16x4_t)raw); }
  TK_INLINE static Halves to_fp16(Vec value) { return (Halves)vcvt_f16_f32((float32x4_t)value); }

  TK_INLINE static Halves to_bf16(Vec value) {
#if defined(__ARM_FEATURE_BF16_VECTOR_ARITHMETIC)
    if constexpr (Isa::kHasPairs) return (Halves)vreinterpret_u16_bf16(vcvt_bf16_f32(value));
#endif
    return Generic::to_bf16(value);
  }
};

template <class Real>
struct Primitives<neon::Isa, Real> : NeonPrimitives<neon::Isa, Real> {};
template <class Real>
struct Primitives<neon_bf16::Isa, Real> : NeonPrimitives<neon_bf16::Isa, Real> {};

}  // namespace torchkeel::cpu
