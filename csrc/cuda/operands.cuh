// Products of 16 by 16 by 8 in float32, on mma.sync.
//
// A float32 is split into two TF32 numbers, and three products of those give all but its last bits.
#pragma once

#include <cfloat>

#include "cuda/ampere.cuh"

namespace torchkeel::cuda {

// A thread's share of 16 terms of kLines rows of A or columns of B, in mma's order: that of the
// first 8 terms, and then of the others.
template <int kLines>
struct Operand {
  static constexpr int kCount = kLines / 2;
  uint32_t high[kCount], low[kCount];

  // The factor makes truncation round about to the nearest, and unlike an addition to the bits it
  // keeps a NaN.
  __device__ __forceinline__ void set(int i, uint32_t bits) {
    const float x = __uint_as_float(bits);
    high[i] = __float_as_uint(x * (1 + 0.7f / 2048)) & 0xffffe000;
    low[i] = __float_as_uint(x - __uint_as_float(high[i]));
  }
};

__device__ __forceinline__ void mma_tf32(float (&c)[4], const uint32_t* a, const uint32_t* b) {
  asm volatile(
      "mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, "
      "{%8, %9}, {%0, %1, %2, %3};"
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
}

// c[i][first + 4 j] += a[i] b[j]. With kSwapped, it gives the very bits of the transposed product
// without.
template <bool kSwapped = false, int kDown, int kAcross, int kSums>
__device__ __forceinline__ void add_products(float (&c)[kDown][kSums], int first,
                                             const Operand<16> (&a)[kDown],
                                             const Operand<8> (&b)[kAcross]) {
  // Each instruction is issued for all products in turn, since a product's own wait for each other.
  auto each = [&](auto f) TK_INLINE_LAMBDA {
#pragma unroll
    for (int n = 0; n < kDown * kAcross; ++n) f(n / kAcross, n % kAcross);
  };
  // Tensor cores truncate their sums, which over many terms adds up. So they sum only these.
  float parts[kDown][kAcross][4] = {};
#pragma unroll
  for (int n = 0; n < 6; ++n) {
    const int half = n < 4 ? n / 2 : n - 4;
    const bool low_a = n < 4 && n % 2 == kSwapped, low_b = n < 4 && !low_a;
    each([&](int i, int j) TK_INLINE_LAMBDA {
      // The low part of an infinity is NaN. This drops it, and leaves the result to the high
      // parts.
      for (float& sum : parts[i][j]) sum = n == 4 ? fmaxf(sum, -FLT_MAX) : sum;
      mma_tf32(parts[i][j], (low_a ? a[i].low : a[i].high) + 4 * half,
               (low_b ? b[j].low : b[j].high) + 2 * half);
    });
  }
  each([&](int i, int j) TK_INLINE_LAMBDA {
#pragma unroll
    for (int e = 0; e < 4; ++e) c[i][first + 4 * j + e] += parts[i][j][e];
  });
}

}  // namespace torchkeel::cuda
