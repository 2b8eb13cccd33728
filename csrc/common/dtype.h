// The element types of the kernels, and the step from a run-time type to a template argument.
#pragma once

#include <cstdint>
#include <type_traits>

#if defined(__HIPCC__)
#include <hip/hip_runtime.h>
#endif

// Always inlined, so that no copy compiled for one instruction set is ever linked into another's.
#define TK_HOST_INLINE [[gnu::always_inline]] inline

// TK_INLINE code also runs on a GPU. TK_DEVICE code calls a backend's own arithmetic, and so never
// runs on a GPU's host.
#if defined(__CUDACC__) || defined(__HIPCC__)
#define TK_INLINE __host__ __device__ __forceinline__
#define TK_DEVICE __device__ __forceinline__
#else
#define TK_INLINE TK_HOST_INLINE
#define TK_DEVICE TK_HOST_INLINE
#endif

// For a lambda whose captures must stay in registers.
#define TK_INLINE_LAMBDA __attribute__((always_inline))

namespace torchkeel {

// Storage only: each backend converts these in its own way. The names are those of the receipts.
struct fp16 {
  uint16_t bits;
};
struct bf16 {
  uint16_t bits;
};
using fp32 = float;
using fp64 = double;

// A member of a kernel's argument that only the host reads. To SYCL, a kernel whose argument holds
// a double needs fp64, which many Intel GPUs lack.
#if defined(KEEL_BACKEND_XPU)
struct HostDouble {
  uint64_t bits;

  void operator=(double value) { bits = __builtin_bit_cast(uint64_t, value); }
  operator double() const { return __builtin_bit_cast(double, bits); }
};
#else
using HostDouble = double;
#endif

// The one table of data types: enumerator, storage, the type that products are summed in, and
// torch's ScalarType. Switches over DType have no default, so the compiler names each that a new
// row leaves incomplete.
#define TK_DTYPES(ROW)              \
  ROW(kFp16, fp16, float, Half)     \
  ROW(kBf16, bf16, float, BFloat16) \
  ROW(kFp32, fp32, float, Float)    \
  ROW(kFp64, fp64, double, Double)

#define TK_ROW(name, ...) name,
enum class DType { TK_DTYPES(TK_ROW) };
#undef TK_ROW

template <class T>
struct TypeTraits;

#define TK_ROW(name, Storage, Sum_, ...)           \
  template <>                                      \
  struct TypeTraits<Storage> {                     \
    using Sum = Sum_;                              \
    static constexpr const char* kName = #Storage; \
  };
TK_DTYPES(TK_ROW)
#undef TK_ROW

template <class T>
using Accumulator = typename TypeTraits<T>::Sum;

template <class T>
inline constexpr const char* kTypeName = TypeTraits<T>::kName;

// Calls `f` with a value of the type that `dtype` stands for.
template <class F>
auto with_dtype(DType dtype, F&& f) {
#define TK_ROW(name, Storage, ...) \
  case DType::name:                \
    return f(Storage{});
  switch (dtype) { TK_DTYPES(TK_ROW) }
#undef TK_ROW
  __builtin_unreachable();
}

// Calls `f` with a value of the type in which products of `dtype` are summed.
template <class F>
auto with_accumulator(DType dtype, F&& f) {
  return with_dtype(dtype, [&](auto type) { return f(Accumulator<decltype(type)>{}); });
}

TK_INLINE constexpr int size_of(DType dtype) {
  int size = 0;
#define TK_ROW(name, Storage, ...) size = dtype == DType::name ? sizeof(Storage) : size;
  TK_DTYPES(TK_ROW)
#undef TK_ROW
  return size;
}

}  // namespace torchkeel
