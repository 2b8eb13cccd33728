// A grid-stride loop, so that no size is too large for the grid.
#include <cuda_runtime.h>
#include <keel/error.h>

#include <algorithm>
#include <cmath>

#include "swiglu.h"

template <class T>
__global__ void swiglu_kernel(const T* gate, const T* up, T* out, int64_t count) {
  const int64_t step = int64_t(gridDim.x) * blockDim.x;
  for (int64_t i = int64_t(blockIdx.x) * blockDim.x + threadIdx.x; i < count; i += step) {
    const Sum<T> x = gate[i];
    out[i] = T(x / (1 + std::exp(-x)) * Sum<T>(up[i]));
  }
}

template <class T>
void swiglu_cuda(const T* gate, const T* up, T* out, int64_t count, void* stream) {
  constexpr int kThreads = 256;
  const int blocks = std::min<int64_t>((count + kThreads - 1) / kThreads, 1 << 16);
  swiglu_kernel<<<blocks, kThreads, 0, static_cast<cudaStream_t>(stream)>>>(gate, up, out, count);
  const cudaError_t error = cudaGetLastError();
  KEEL_CHECK(error == cudaSuccess, "swiglu: the launch failed: ", cudaGetErrorString(error), ".");
}

template void swiglu_cuda(const Half*, const Half*, Half*, int64_t, void*);
template void swiglu_cuda(const BFloat16*, const BFloat16*, BFloat16*, int64_t, void*);
template void swiglu_cuda(const float*, const float*, float*, int64_t, void*);
template void swiglu_cuda(const double*, const double*, double*, int64_t, void*);
