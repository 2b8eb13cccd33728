// The warp functions of ATen/cuda/DeviceUtils.cuh.
#pragma once

#include <keel/compat/numbers.h>

#define KEEL_COMPAT_SHUFFLE(NAME, intrinsic)                                                  \
  template <class T>                                                                          \
  __device__ __forceinline__ T NAME(T value, int lane, int width = 32, unsigned mask = ~0u) { \
    if constexpr (keel::compat::kIsHalf<T>) {                                                 \
      return T(intrinsic(mask, value.x, lane, width), T::from_bits());                        \
    } else if constexpr (c10::is_complex<T>::value) {                                         \
      return T(NAME(value.real(), lane, width, mask), NAME(value.imag(), lane, width, mask)); \
    } else {                                                                                  \
      return intrinsic(mask, value, lane, width);                                             \
    }                                                                                         \
  }
KEEL_COMPAT_SHUFFLE(WARP_SHFL, __shfl_sync)
KEEL_COMPAT_SHUFFLE(WARP_SHFL_DOWN, __shfl_down_sync)
KEEL_COMPAT_SHUFFLE(WARP_SHFL_UP, __shfl_up_sync)
KEEL_COMPAT_SHUFFLE(WARP_SHFL_XOR, __shfl_xor_sync)
#undef KEEL_COMPAT_SHUFFLE

__device__ __forceinline__ unsigned ACTIVE_MASK() { return __activemask(); }
__device__ __forceinline__ void WARP_SYNC(unsigned mask = ~0u) { __syncwarp(mask); }
__device__ __forceinline__ unsigned WARP_BALLOT(int vote, unsigned mask = ~0u) {
  return __ballot_sync(mask, vote);
}

template <class T>
__device__ __forceinline__ T doLdg(const T* address) {
  return __ldg(address);
}

template <class T>
C10_HOST_DEVICE T THCCeilDiv(T a, T b) {
  return c10::ceil_div(a, b);
}

namespace at::cuda {
template <class T>
C10_HOST_DEVICE T ATenCeilDiv(T a, T b) {
  return ceil_div(a, b);
}
}  // namespace at::cuda
