// Launches and shared memory: the parts of CUDA's language that SYCL can't be given under the same
// spelling. With these, the kernels in gpu/ are one source for CUDA, HIP and SYCL.
#pragma once

#include <type_traits>

#include "gpu/runtime.h"

#if defined(KEEL_BACKEND_XPU)
#include "xpu/dialect.h"
#else

// Names a __global__ function, to be given to a launch.
#define TK_KERNEL(...) __VA_ARGS__
// Declares a variable that a block's threads share.
#define TK_SHARED(name, ...) __shared__ ::torchkeel::gpu::Same<__VA_ARGS__> name
// For a loop with a long body, which is unrolled only to keep a few sums in registers.
#define TK_UNROLL_LONG _Pragma("unroll")

namespace torchkeel::gpu {

template <class T>
using Same = T;

// The `shared_bytes` of the launch.
template <class T>
__device__ __forceinline__ T* launch_memory() {
  extern __shared__ double block_memory[];
  return reinterpret_cast<T*>(block_memory);
}

// This form returns the launch's own status. HIP's last error may be anyone's in the process.
template <class... Parameters>
void launch_kernel(void (*kernel)(Parameters...), dim3 grid, dim3 block, int shared_bytes,
                   const Context& context, std::remove_const_t<Parameters>... arguments) {
  checked_blocks(grid.x, block.x);
  void* addresses[] = {&arguments...};
  check(TK_RUNTIME(LaunchKernel)(reinterpret_cast<const void*>(kernel), grid, block, addresses,
                                 shared_bytes, context.stream),
        "launching a kernel");
}

}  // namespace torchkeel::gpu
#endif
