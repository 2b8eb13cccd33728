// Hopper's clusters: a few blocks that run at once, and can read each other's shared memory.
// Before it, and in an ordinary launch, each block is a cluster of its own.
#pragma once

#include "gpu/launch.cuh"

namespace torchkeel::cuda::cluster {

// The most that every such GPU takes.
inline constexpr int kMostBlocks = 8;

#if __CUDA_ARCH__ >= 900
__device__ __forceinline__ int size() { return __clusterSizeInBlocks(); }

__device__ __forceinline__ void sync() { __cluster_barrier_arrive(), __cluster_barrier_wait(); }

// A block's shared memory ends with it.
__device__ __forceinline__ void await_readers() {
  __cluster_barrier_arrive_relaxed(), __cluster_barrier_wait();
}

template <class T>
__device__ __forceinline__ const T* in_block(int rank, const T* own) {
  return static_cast<const T*>(__cluster_map_shared_rank(own, rank));
}
#else
__device__ __forceinline__ int size() { return 1; }
__device__ __forceinline__ void sync() {}
__device__ __forceinline__ void await_readers() {}

template <class T>
__device__ __forceinline__ const T* in_block(int, const T* own) {
  return own;
}
#endif

template <class Kernel, class... Arguments>
void launch(Kernel kernel, int clusters, int blocks, int threads, int shared_bytes,
            const gpu::Context& context, const Arguments&... arguments) {
  cudaLaunchAttribute shape{cudaLaunchAttributeClusterDimension};
  shape.val.clusterDim = {unsigned(blocks), 1, 1};
  const cudaLaunchConfig_t config{dim3(clusters * blocks), dim3(threads), size_t(shared_bytes),
                                  context.stream,          &shape,        1};
  gpu::check(cudaLaunchKernelEx(&config, kernel, arguments...), "launching a kernel");
}

}  // namespace torchkeel::cuda::cluster
