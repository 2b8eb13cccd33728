// What the binding knows of the kernels: plain pointers, and no torch.
#pragma once

#include <torch/headeronly/util/BFloat16.h>
#include <torch/headeronly/util/Half.h>

#include <cstdint>
#include <type_traits>

using torch::headeronly::BFloat16;
using torch::headeronly::Half;

// The type that a T is computed in.
template <class T>
using Sum = std::conditional_t<std::is_same_v<T, double>, double, float>;

// Each is defined for Half, BFloat16, float and double.
template <class Cpu, class T>
void swiglu_cpu(const T* gate, const T* up, T* out, int64_t count);
template <class T>
void swiglu_cuda(const T* gate, const T* up, T* out, int64_t count, void* stream);
