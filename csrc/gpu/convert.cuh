// Conversions between the storage types and the types that sums are kept in, and between threads.
#pragma once

#if defined(KEEL_BACKEND_XPU)
#include "xpu/dialect.h"
#elif defined(__HIPCC__)
#include <hip/hip_runtime.h>
#else
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#endif

#include "common/dtype.h"

namespace torchkeel::gpu {

// `exchange` gives the value of the thread whose number differs by the bits in `mask`, which is
// below 16. `sync_any` is a barrier that says whether any thread of the block set `flag`.
#if defined(__HIPCC__) || defined(KEEL_BACKEND_XPU)
__device__ __forceinline__ float widen(fp16 x) { return __builtin_bit_cast(_Float16, x); }
__device__ __forceinline__ fp16 to_fp16(float x) { return __builtin_bit_cast(fp16, _Float16(x)); }

// To the nearest, and to even from halfway. Rounding could carry a NaN over into infinity or 0.
__device__ __forceinline__ bf16 to_bf16(float x) {
  const uint32_t bits = __float_as_uint(x);
  return {uint16_t(x != x ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16)};
}

template <class T>
__device__ __forceinline__ T exchange(T value, int mask) {
  return __shfl_xor(value, mask);
}

// Here it is a reduction, which need not order memory.
__device__ __forceinline__ bool sync_any(bool flag) {
  __syncthreads();
  return __syncthreads_or(flag);
}
#else
__device__ __forceinline__ float widen(fp16 x) { return __half2float(__ushort_as_half(x.bits)); }
__device__ __forceinline__ fp16 to_fp16(float x) { return {__half_as_ushort(__float2half_rn(x))}; }
__device__ __forceinline__ bf16 to_bf16(float x) {
  return {__bfloat16_as_ushort(__float2bfloat16_rn(x))};
}

template <class T>
__device__ __forceinline__ T exchange(T value, int mask) {
  return __shfl_xor_sync(~0u, value, mask);
}

__device__ __forceinline__ bool sync_any(bool flag) { return __syncthreads_or(flag); }
#endif

__device__ __forceinline__ float widen(bf16 x) { return __uint_as_float(uint32_t{x.bits} << 16); }
__device__ __forceinline__ float widen(float x) { return x; }
__device__ __forceinline__ double widen(double x) { return x; }

template <class T>
__device__ __forceinline__ T narrow(Accumulator<T> x) {
  if constexpr (std::is_same_v<T, fp16>) {
    return to_fp16(x);
  } else if constexpr (std::is_same_v<T, bf16>) {
    return to_bf16(x);
  } else {
    return x;
  }
}

// Element `index` of an array whose type is known only at run time.
template <class Real>
__device__ __forceinline__ Real load_as(DType dtype, const char* data, int64_t index) {
  switch (dtype) {
    case DType::kFp16:
      return widen(reinterpret_cast<const fp16*>(data)[index]);
    case DType::kBf16:
      return widen(reinterpret_cast<const bf16*>(data)[index]);
    case DType::kFp32:
      if constexpr (!std::is_same_v<Real, float>)
        return reinterpret_cast<const float*>(data)[index];
      break;
    case DType::kFp64:
      break;
  }
  return reinterpret_cast<const Real*>(data)[index];
}

// Real must be the accumulator of `dtype`.
template <class Real>
__device__ __forceinline__ void store_as(DType dtype, char* data, int64_t index, Real value) {
  if constexpr (std::is_same_v<Real, float>) {
    switch (dtype) {
      case DType::kFp16:
      case DType::kBf16:
        reinterpret_cast<uint16_t*>(data)[index] =
            dtype == DType::kFp16 ? narrow<fp16>(value).bits : narrow<bf16>(value).bits;
        return;
      case DType::kFp32:
      case DType::kFp64:
        break;
    }
  }
  reinterpret_cast<Real*>(data)[index] = value;
}

// Adjacent elements that move in one instruction.
template <class T, int kCount>
struct alignas(sizeof(T) * kCount < 16 ? sizeof(T) * kCount : 16) Pack {
  T at[kCount];
};

// With `once`, an NVIDIA GPU's L2 evicts the line first, and so keeps what is still to be read.
template <class P>
__device__ __forceinline__ void store_pack(void* to, const P& value, bool once) {
#if defined(__CUDA_ARCH__)
  if constexpr (sizeof(P) == 16) {
    uint4 bits;
    memcpy(&bits, &value, sizeof(bits));
    if (once) return __stcs(static_cast<uint4*>(to), bits);
  }
#endif
  *static_cast<P*>(to) = value;
}

template <class P>
__device__ __forceinline__ bool is_aligned_for(const void* address) {
  return reinterpret_cast<uintptr_t>(address) % alignof(P) == 0;
}

}  // namespace torchkeel::gpu
