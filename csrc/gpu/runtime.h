// The few names that the portable GPU kernels need from a vendor's runtime. Nothing else in gpu/
// names CUDA, and nothing there assumes a warp size, so HIP needs only another version of this.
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
};

}  // namespace torchkeel::gpu
