// What comes before and after a vendor's solver, which works in place on column-major matrices and
// promises nothing for NaN, or for the triangle that it was told to ignore.
#pragma once

#include "common/linalg/problem.h"
#include "gpu/launch.cuh"

namespace torchkeel::gpu {

inline constexpr int kStagingThreads = 256;

template <class Step>
__global__ void each_kernel(Step step, int64_t count) {
  const int64_t threads = int64_t{gridDim.x} * blockDim.x;
  for (int64_t i = int64_t{blockIdx.x} * blockDim.x + threadIdx.x; i < count; i += threads) step(i);
}

// Calls `step(i)` on the GPU for each i below `count`.
template <class Step>
void for_each(int64_t count, const Context& context, const Step& step) {
  if (count == 0) return;
  const int blocks = lesser(ceil_div(count, kStagingThreads), 64 * context.multiprocessors);
  launch_kernel(TK_KERNEL(each_kernel<Step>), blocks, kStagingThreads, 0, context, step, count);
}

// For each entry of `to`. With `lower`, the entries above the diagonal become 0 unread.
template <class T>
struct CopyEntry {
  linalg::Matrices from;
  T* to;
  int64_t rows, cols;
  bool lower;

  __device__ void operator()(int64_t index) const {
    const int64_t i = index % rows, j = index / rows % cols, item = index / rows / cols;
    to[index] = lower && i < j ? 0 : from.of<T>(item)[i * from.row + j * from.col];
  }
};

// For each entry.
template <class T>
struct ClearUpper {
  T* matrices;
  int64_t n;

  __device__ void operator()(int64_t index) const {
    if (index % n < index / n % n) matrices[index] = 0;
  }
};

// For each item.
template <class T>
struct PointAt {
  T** pointers;
  T* first;
  int64_t stride;

  __device__ void operator()(int64_t item) const { pointers[item] = first + item * stride; }
};

// For each item: a factor with NaN or infinity on its diagonal has failed there, whatever the
// solver said.
template <class T>
struct CheckDiagonal {
  const T* factors;
  int64_t n;
  int32_t* info;

  __device__ void operator()(int64_t item) const {
    int32_t code = info[item];
    for (int64_t j = (code > 0 ? code : n) - 1; j >= 0; --j) {
      const T root = factors[item * n * n + j * (n + 1)];
      if (!(root > 0 && root - root == 0)) code = j + 1;
    }
    info[item] = code;
  }
};

}  // namespace torchkeel::gpu
