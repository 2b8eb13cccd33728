// torch's CUDA streams, guards, handles and allocator.
//
// The shims are looked up at first use, so a port also loads beside a torch without CUDA.
#pragma once

#include <cuda.h>
#include <cuda_runtime_api.h>
#include <keel/compat/context.h>

namespace keel::compat {
void check_cuda(cudaError_t status, const char* file, int line);
}

#define C10_CUDA_CHECK(...) \
  KEEL_COMPAT_STATEMENT(::keel::compat::check_cuda((__VA_ARGS__), __FILE__, __LINE__))
#define AT_CUDA_CHECK(...) C10_CUDA_CHECK(__VA_ARGS__)
#define C10_CUDA_KERNEL_LAUNCH_CHECK() C10_CUDA_CHECK(cudaGetLastError())
#define TORCH_CUDABLAS_CHECK(...)                                                         \
  KEEL_COMPAT_STATEMENT(const int keel_status = (__VA_ARGS__);                            \
                        TORCH_CHECK(keel_status == 0, "CUDA error: status ", keel_status, \
                                    " when calling `" #__VA_ARGS__ "`"))
#define TORCH_CUDASPARSE_CHECK(...) TORCH_CUDABLAS_CHECK(__VA_ARGS__)

struct cublasContext;
struct cusparseContext;

namespace c10::cuda {

DeviceIndex device_count();
DeviceIndex current_device();
void set_device(DeviceIndex device);
inline void device_synchronize() { C10_CUDA_CHECK(cudaDeviceSynchronize()); }

class CUDAStream {
 public:
  CUDAStream(cudaStream_t stream, DeviceIndex device) : stream_(stream), device_(device) {}
  cudaStream_t stream() const { return stream_; }
  operator cudaStream_t() const { return stream_; }
  DeviceIndex device_index() const { return device_; }
  Device device() const { return {kCUDA, device_}; }
  void synchronize() const;
  bool query() const;
  bool operator==(const CUDAStream& o) const {
    return stream_ == o.stream_ && device_ == o.device_;
  }
  bool operator!=(const CUDAStream& other) const { return !(*this == other); }

 private:
  cudaStream_t stream_;
  DeviceIndex device_;
};

CUDAStream getCurrentCUDAStream(DeviceIndex device = -1);
CUDAStream getStreamFromPool(bool high_priority = false, DeviceIndex device = -1);
void setCurrentCUDAStream(CUDAStream stream);
inline CUDAStream getDefaultCUDAStream(DeviceIndex device = -1) {
  return {nullptr, device < 0 ? current_device() : device};
}
inline CUDAStream getStreamFromExternal(cudaStream_t stream, DeviceIndex device) {
  return {stream, device};
}

struct OptionalCUDAGuard : OptionalDeviceGuard {
  OptionalCUDAGuard() = default;
  explicit OptionalCUDAGuard(optional<Device> device) {
    if (device) set_device(*device);
  }
  explicit OptionalCUDAGuard(optional<DeviceIndex> index) {
    if (index) set_index(*index);
  }
  void set_device(Device device) {
    TORCH_CHECK(device.is_cuda(),
                "CUDAGuardImpl initialized with non-CUDA DeviceType: ", device.type());
    reset_device(device);
  }
  void set_index(DeviceIndex index) { set_device({kCUDA, index}); }
};

struct CUDAGuard : OptionalCUDAGuard {
  explicit CUDAGuard(Device device) { set_device(device); }
  explicit CUDAGuard(DeviceIndex index) { set_index(index); }
};

class CUDAStreamGuard {
 public:
  explicit CUDAStreamGuard(CUDAStream stream)
      : device_(stream.device()), before_(getCurrentCUDAStream(stream.device_index())) {
    setCurrentCUDAStream(stream);
  }
  ~CUDAStreamGuard() { setCurrentCUDAStream(before_); }

 private:
  CUDAGuard device_;
  CUDAStream before_;
};

enum class CaptureStatus { None, Active, Invalidated };

inline CaptureStatus currentStreamCaptureStatusMayInitCtx() {
  cudaStreamCaptureStatus status;
  C10_CUDA_CHECK(cudaStreamIsCapturing(getCurrentCUDAStream(), &status));
  return CaptureStatus(status);
}

}  // namespace c10::cuda

namespace c10 {

// Memory from torch's allocator, for as long as this lives.
class DataPtr {
 public:
  DataPtr() = default;
  explicit DataPtr(at::Tensor bytes) : bytes_(std::move(bytes)) {}
  void* get() const { return bytes_.defined() ? bytes_.data_ptr() : nullptr; }
  void* mutable_get() const { return get(); }
  void clear() { bytes_.reset(); }

 private:
  at::Tensor bytes_;
};

struct Allocator {
  DataPtr allocate(size_t bytes) const {
    return DataPtr(at::empty({int64_t(bytes)}, TensorOptions(kCUDA).dtype(kByte)));
  }
  void* raw_allocate(size_t bytes) const;
  void raw_deallocate(void* pointer) const;
};

namespace cuda::CUDACachingAllocator {
inline Allocator* get() {
  static Allocator allocator;
  return &allocator;
}
inline void* raw_alloc(size_t bytes) { return get()->raw_allocate(bytes); }
inline void raw_delete(void* pointer) { get()->raw_deallocate(pointer); }
inline void emptyCache() { keel::compat::ask_torch<void>("cuda.empty_cache"); }
}  // namespace cuda::CUDACachingAllocator

}  // namespace c10

namespace at::cuda {

cudaDeviceProp* getDeviceProperties(DeviceIndex device);
inline cudaDeviceProp* getCurrentDeviceProperties() {
  return getDeviceProperties(current_device());
}
inline int warp_size() { return getCurrentDeviceProperties()->warpSize; }
inline int64_t getNumGPUs() { return device_count(); }
inline bool is_available() { return device_count() > 0; }
inline Allocator* getCUDADeviceAllocator() { return CUDACachingAllocator::get(); }
inline CaptureStatus currentStreamCaptureStatus() { return currentStreamCaptureStatusMayInitCtx(); }
cublasContext* getCurrentCUDABlasHandle();
cusparseContext* getCurrentCUDASparseHandle();

struct ThrustAllocator {
  using value_type = char;
  char* allocate(std::ptrdiff_t bytes) {
    return static_cast<char*>(CUDACachingAllocator::raw_alloc(bytes));
  }
  void deallocate(char* pointer, size_t) { CUDACachingAllocator::raw_delete(pointer); }
};

class CUDAEvent {
 public:
  CUDAEvent(unsigned flags = cudaEventDisableTiming) : flags_(flags) {}
  cudaEvent_t event() const { return event_.get(); }
  operator cudaEvent_t() const { return event(); }
  void record(const CUDAStream& stream = getCurrentCUDAStream());
  void block(const CUDAStream& stream) const;
  void synchronize() const;
  bool query() const;
  float elapsed_time(const CUDAEvent& end) const;

 private:
  unsigned flags_;
  std::shared_ptr<CUevent_st> event_;
};

}  // namespace at::cuda
