// What the binding and the kernels share: plain pointers, and the arithmetic for one element.
#pragma once

#include <torch/headeronly/util/BFloat16.h>
#include <torch/headeronly/util/Half.h>

#include <cmath>
#include <cstdint>
#include <type_traits>

using torch::headeronly::BFloat16;
using torch::headeronly::Half;

// Each backend defines this for Half, BFloat16, float and double. `stream` is null on the CPU.
template <class T>
void launch_swiglu(const T* gate, const T* up, T* out, int64_t count, void* stream);

template <class T>
C10_HOST_DEVICE T swiglu_of(T gate, T up) {
  using Wide = std::conditional_t<std::is_same_v<T, double>, double, float>;
  const Wide x = gate;
  return T(x / (1 + std::exp(-x)) * Wide(up));
}
