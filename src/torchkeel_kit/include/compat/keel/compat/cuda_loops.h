// The helpers of ATen/cuda/detail/KernelUtils.h.
#pragma once

#include <keel/compat/errors.h>

#include <climits>

// The counter is wide, so that its last step can't overflow.
#define CUDA_KERNEL_LOOP_TYPE(i, n, Index)                             \
  int64_t keel_place = int64_t{blockIdx.x} * blockDim.x + threadIdx.x; \
  for (Index i = keel_place; keel_place < (n);                         \
       keel_place += int64_t{blockDim.x} * gridDim.x, i = keel_place)
#define CUDA_KERNEL_LOOP(i, n) CUDA_KERNEL_LOOP_TYPE(i, n, int)

namespace at::cuda::detail {

constexpr int CUDA_NUM_THREADS = 1024;

inline int GET_BLOCKS(int64_t count, int64_t threads = CUDA_NUM_THREADS) {
  TORCH_CHECK(count > 0, "CUDA kernel launch blocks must be positive, but got N=", count);
  const int64_t blocks = (count - 1) / threads + 1;
  TORCH_CHECK(blocks <= INT_MAX, "Can't schedule too many blocks on CUDA device");
  return int(blocks);
}

}  // namespace at::cuda::detail
