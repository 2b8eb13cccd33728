// Conversions between the storage types and the types that sums are kept in.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "common/dtype.h"

namespace torchkeel::gpu {

__device__ __forceinline__ float widen(fp16 x) { return __half2float(__ushort_as_half(x.bits)); }
__device__ __forceinline__ float widen(bf16 x) { return __uint_as_float(uint32_t{x.bits} << 16); }
__device__ __forceinline__ float widen(float x) { return x; }
__device__ __forceinline__ double widen(double x) { return x; }

template <class T>
__device__ __forceinline__ T narrow(Accumulator<T> x) {
  if constexpr (std::is_same_v<T, fp16>) {
    return {__half_as_ushort(__float2half_rn(x))};
  } else if constexpr (std::is_same_v<T, bf16>) {
    return {__bfloat16_as_ushort(__float2bfloat16_rn(x))};
  } else {
    return x;
  }
}

// Element `index` of an array whose type is known only at run time.
template <class Real>
__device__ __forceinline__ Real load_as(DType dtype, const char* data, int64_t index) {
  if constexpr (std::is_same_v<Real, float>) {
    if (dtype == DType::kFp16) return widen(reinterpret_cast<const fp16*>(data)[index]);
    if (dtype == DType::kBf16) return widen(reinterpret_cast<const bf16*>(data)[index]);
  } else if (dtype != DType::kFp64) {
    return load_as<float>(dtype, data, index);
  }
  return reinterpret_cast<const Real*>(data)[index];
}

// Real must be the accumulator of `dtype`.
template <class Real>
__device__ __forceinline__ void store_as(DType dtype, char* data, int64_t index, Real value) {
  if (std::is_same_v<Real, double> || dtype == DType::kFp32) {
    reinterpret_cast<Real*>(data)[index] = value;
  } else {
    reinterpret_cast<uint16_t*>(data)[index] =
        dtype == DType::kFp16 ? narrow<fp16>(value).bits : narrow<bf16>(value).bits;
  }
}

// The value of the thread whose number differs by the bits in `mask`, which is below 32.
template <class T>
__device__ __forceinline__ T exchange(T value, int mask) {
  return __shfl_xor_sync(~0u, value, mask);
}

// Adjacent elements that move in one instruction.
template <class T, int kCount>
struct alignas(sizeof(T) * kCount < 16 ? sizeof(T) * kCount : 16) Pack {
  T at[kCount];
};

template <class P>
__device__ __forceinline__ bool is_aligned_for(const void* address) {
  return reinterpret_cast<uintptr_t>(address) % alignof(P) == 0;
}

}  // namespace torchkeel::gpu
