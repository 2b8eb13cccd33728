// Where registers can't hold the gradients of both k and v, or only for few rows, backward gives
// the same rows to a pair of warps. The first finds the weights, and hands its partner the factors
// by which their gradients become those of the scores. So no product is computed twice.
#pragma once

#include "cuda/attention/backward_rows.cuh"

namespace torchkeel::cuda {

enum class Role { kWeighs, kDerives };

// Shared memory for kCount factors from each thread of four warps, to its like in the next four.
template <int kCount>
struct Handover {
  gpu::Pack<float, 4> fours[kCount / 4][128];

  __device__ __forceinline__ void put(const float* factors) {
#pragma unroll
    for (int e = 0; e < kCount; e += 4) {
      fours[e / 4][threadIdx.x % 128] = {
          {factors[e], factors[e + 1], factors[e + 2], factors[e + 3]}};
    }
  }

  __device__ __forceinline__ void get(float* factors) const {
#pragma unroll
    for (int e = 0; e < kCount; e += 4) {
      const gpu::Pack<float, 4> four = fours[e / 4][threadIdx.x % 128];
#pragma unroll
      for (int i = 0; i < 4; ++i) factors[e + i] = four.at[i];
    }
  }
};

}  // namespace torchkeel::cuda
