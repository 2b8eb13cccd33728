// The few names that the portable GPU kernels need from a vendor's runtime. Only this, convert.cuh
// and early_launch.cuh name CUDA in gpu/, and nothing there assumes a warp size.
#pragma once

#include <cuda_runtime_api.h>
#include <keel/error.h>

#include <cstdint>

namespace torchkeel::gpu {

using Stream = cudaStream_t;

inline void check(cudaError_t status, const char* doing) {
  KEEL_CHECK(status == cudaSuccess, "torchkeel: CUDA failed while ", doing, ": ",
             cudaGetErrorString(status), ".");
}

inline void check_launch() { check(cudaGetLastError(), "launching a kernel"); }

// `count`, as the first dimension of a grid.
inline int checked_blocks(int64_t count) {
  KEEL_CHECK(count <= INT32_MAX, "torchkeel: the call needs ", count,
             " blocks, which is more than one launch can have. Split the batch.");
  return count;
}

// Device memory that lasts until the work queued by this call is done.
struct Allocator {
  void* (*allocate)(void* owner, int64_t bytes);
  void* owner;

  template <class T>
  T* get(int64_t count) const {
    return static_cast<T*>(allocate(owner, count * sizeof(T)));
  }
};

struct Context {
  Stream stream;
  Allocator allocator;
  int device;
  int multiprocessors;
  int shared_bytes;     // of one multiprocessor
  bool launches_early;  // see early_launch.cuh

  // A value on the device that starts at 0, such as a counter that blocks draw work from.
  template <class T>
  T* zeroed() const {
    T* value = allocator.get<T>(1);
    check(cudaMemsetAsync(value, 0, sizeof(T), stream), "clearing a counter");
    return value;
  }
};

}  // namespace torchkeel::gpu
