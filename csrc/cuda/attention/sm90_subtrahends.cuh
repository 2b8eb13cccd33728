// Has the tensor cores subtract a number from each column of a warpgroup's sums, as one more step
// of their product.
//
// Backward subtracts each query's statistics. Where queries are columns, a thread that reads its
// own waits for shared memory behind the products, which costs more than that step does.
#pragma once

#include "cuda/wgmma.cuh"

namespace torchkeel::cuda::sm90 {

// A column's line of the right operand: three bf16 terms whose sum is a float32, and five zeros.
struct alignas(16) Subtrahend {
  uint32_t terms[4];

  __device__ __forceinline__ static Subtrahend of(float x) {
    constexpr uint32_t kKept = 0xffff0000;
    const uint32_t first = __float_as_uint(x) & kKept;
    const float rest = isfinite(x) ? x - __uint_as_float(first) : 0;
    const uint32_t second = __float_as_uint(rest) & kKept;
    return {{first | second >> 16, __float_as_uint(rest - __uint_as_float(second)) & kKept, 0, 0}};
  }
};

class Subtraction {
 public:
  // Before the batch.
  __device__ __forceinline__ Subtraction() { fence(factors_); }

  template <int kCount>
  __device__ __forceinline__ void issue(float (&sums)[kCount], const Subtrahend* columns) const {
    wgmma::issue<0>(bf16{}, sums, factors_, Lines{(shared_address(columns) & 0x3ffff) >> 4}, true);
  }

 private:
  // As SharedOperand, without a swizzle. Eight lines take 128 bytes, and the last eight terms of a
  // step lie where the first do.
  struct Lines {
    static constexpr int kTransposed = 0;
    static constexpr uint32_t kHighWord = 128 >> 4;

    uint32_t low_word;

    __device__ static constexpr int offset(int) { return 0; }
  };

  // So each term counts twice, and all its factors are -0.5.
  static constexpr uint32_t kPair = 0xbf00bf00;
  uint32_t factors_[4] = {kPair, kPair, kPair, kPair};
};

}  // namespace torchkeel::cuda::sm90
