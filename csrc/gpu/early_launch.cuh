// Starts a kernel while the one before it is still finishing, which hides the gap between two
// launches. Where the GPU can't, these amount to an ordinary launch.
#pragma once

#include "gpu/launch.cuh"

namespace torchkeel::gpu {

// In the earlier kernel: the next may start once every block has come here, or has ended.
__device__ __forceinline__ void admit_successor() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// In the later kernel, before it touches memory: waits until the earlier one has ended.
__device__ __forceinline__ void await_predecessor() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

template <class Kernel, class... Arguments>
void launch_early(Kernel kernel, dim3 grid, int threads, int shared_bytes, const Context& context,
                  Arguments... arguments) {
#if defined(__HIPCC__) || defined(KEEL_BACKEND_XPU)
  launch_kernel(kernel, grid, threads, shared_bytes, context, arguments...);
#else
  cudaLaunchAttribute early{cudaLaunchAttributeProgrammaticStreamSerialization};
  early.val.programmaticStreamSerializationAllowed = 1;
  const cudaLaunchConfig_t config{grid,           dim3(threads), size_t(shared_bytes),
                                  context.stream, &early,        context.launches_early};
  check(cudaLaunchKernelEx(&config, kernel, arguments...), "launching a kernel");
#endif
}

}  // namespace torchkeel::gpu
