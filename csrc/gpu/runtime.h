// The few names that the portable GPU kernels need from a vendor's runtime: CUDA, HIP or SYCL. Only
// this, launch.cuh, convert.cuh and early_launch.cuh tell them apart in gpu/.
//
// Kernels there hold for waves of 16, 32 and 64 threads: they trade values only within aligned runs
// of up to 16, and count on no order between threads without a barrier. A block takes at most 256
// threads and 48 KB of shared memory. Only a kernel for doubles may hold one, even in an argument.
#pragma once

#include <keel/error.h>

#include <cstdint>
#include <optional>

#if defined(KEEL_BACKEND_XPU)
#define TK_LAUNCH_BOUNDS(threads, blocks)
#elif defined(KEEL_BACKEND_ROCM)
#include <hip/hip_runtime_api.h>
#define TK_RUNTIME(name) hip##name
// HIP's second bound counts waves, not blocks. And with 64 KB of shared memory on a multiprocessor,
// that limits the blocks on it before registers do.
#define TK_LAUNCH_BOUNDS(threads, blocks) __launch_bounds__(threads)
#else
#include <cuda_runtime_api.h>
#define TK_RUNTIME(name) cuda##name
#define TK_LAUNCH_BOUNDS(threads, blocks) __launch_bounds__(threads, blocks)
#endif

namespace torchkeel::gpu {

#if defined(KEEL_BACKEND_XPU)
// A sycl::queue, which knows its device. xpu/context.cpp defines `fill_with_zeros`.
using Stream = void*;

constexpr int64_t most_blocks(int) { return INT32_MAX; }
inline void select_device(int) {}
void fill_with_zeros(void* memory, size_t bytes, Stream stream);
#else
#if defined(KEEL_BACKEND_ROCM)
inline constexpr const char* kRuntimeName = "HIP";

// An AMD GPU counts each dimension of a grid in threads, in 32 bits.
constexpr int64_t most_blocks(int threads) {
  return (threads < 2 ? INT32_MAX : UINT32_MAX) / threads;
}

inline hipError_t pin(void** memory, size_t bytes) {
  return hipHostMalloc(memory, bytes,
                       hipHostMallocPortable | hipHostMallocMapped | hipHostMallocCoherent);
}
#else
inline constexpr const char* kRuntimeName = "CUDA";

constexpr int64_t most_blocks(int) { return INT32_MAX; }

inline cudaError_t pin(void** memory, size_t bytes) {
  return cudaHostAlloc(memory, bytes, cudaHostAllocPortable | cudaHostAllocMapped);
}
#endif

using Stream = TK_RUNTIME(Stream_t);

inline void check(TK_RUNTIME(Error_t) status, const char* doing) {
  if (status == TK_RUNTIME(Success)) return;
  // The runtime remembers a failure until it is read, and would blame the next launch for it.
  static_cast<void>(TK_RUNTIME(GetLastError)());
  keel::fail("torchkeel: ", kRuntimeName, " failed while ", doing, ": ",
             TK_RUNTIME(GetErrorString)(status), ".");
}

inline void check_launch() { check(TK_RUNTIME(GetLastError)(), "launching a kernel"); }

#if defined(KEEL_BACKEND_ROCM)
inline void select_device(int device) { check(hipSetDevice(device), "selecting the GPU"); }
#else
// Found through the runtime, so that the library loads on a machine with no driver.
template <class Function>
Function* driver_function(const char* name) {
  void* found = nullptr;
  check(cudaGetDriverEntryPointByVersion(name, &found, 12000, cudaEnableDefault, nullptr),
        "looking up a function of the driver");
  KEEL_CHECK(found != nullptr, "torchkeel: this NVIDIA driver is older than CUDA 12. Update it.");
  return reinterpret_cast<Function*>(found);
}

// The id of the thread's current CUDA context, if it has one. No two contexts ever share an id.
inline std::optional<uint64_t> current_context() {
  static const auto get_current = driver_function<int(void**)>("cuCtxGetCurrent");
  static const auto get_id = driver_function<int(void*, unsigned long long*)>("cuCtxGetId");
  void* context = nullptr;
  unsigned long long id = 0;
  // Asking for the id of no context is an error, which compute-sanitizer reports to its users.
  if (get_current(&context) != 0 || context == nullptr || get_id(context, &id) != 0) return {};
  return id;
}

// torch's guard may have left a new thread, such as autograd's, with no current context. But
// cudaSetDevice would also replace one that the caller chose, such as a green context.
inline void select_device(int device) {
  int current = -1;
  if (current_context()) check(cudaGetDevice(&current), "reading the current GPU");
  if (current != device) check(cudaSetDevice(device), "selecting the GPU");
}
#endif

inline void fill_with_zeros(void* memory, size_t bytes, Stream stream) {
  check(TK_RUNTIME(MemsetAsync)(memory, 0, bytes, stream), "clearing a workspace");
}
#endif

// `count`, as the first dimension of a grid whose blocks have `threads` in theirs.
inline int checked_blocks(int64_t count, int threads = 1) {
  KEEL_CHECK(count <= most_blocks(threads), keel::kUnsupported, "the call needs ", count,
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
  bool flushes_fp16;    // whether the matrix cores take subnormal float16 numbers as 0

  // Values on the device that start at 0, such as a counter that blocks draw work from.
  template <class T>
  T* zeroed(int64_t count = 1) const {
    T* values = allocator.get<T>(count);
    fill_with_zeros(values, count * sizeof(T), stream);
    return values;
  }
};

}  // namespace torchkeel::gpu
