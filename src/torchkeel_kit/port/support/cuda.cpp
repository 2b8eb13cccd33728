// torch's CUDA state.
#include <keel/compat/cuda_random.h>

#include "support.h"

#define KEEL_CUDA_SHIM(shim, ...)                                                            \
  do {                                                                                       \
    static auto* found = keel::compat::find_shim<decltype(shim)>(#shim, "libtorch_cuda.so"); \
    TORCH_CHECK(found, "this needs a torch that was built with CUDA");                       \
    if (found(__VA_ARGS__)) keel::compat::shim_failed(#shim);                                \
  } while (false)

void keel::compat::check_cuda(cudaError_t status, const char* file, int line) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // So that it doesn't fail the next launch too.
  throw Error(str("CUDA error: ", cudaGetErrorString(status), " (at ", file, ":", line, ")"));
}

namespace c10::cuda {
namespace {

DeviceIndex or_current(DeviceIndex device) { return device < 0 ? current_device() : device; }

bool is_done(cudaError_t status) {
  if (status == cudaErrorNotReady) return cudaGetLastError(), false;
  C10_CUDA_CHECK(status);
  return true;
}

}  // namespace

DeviceIndex device_count() { return torch::cuda::device_count(); }
void set_device(DeviceIndex device) { keel::compat::ask_torch<void>("cuda.set_device", device); }

DeviceIndex current_device() {
  int32_t index;
  KEEL_SHIM(aoti_torch_get_current_device_index, &index);
  return index;
}

void CUDAStream::synchronize() const {
  const CUDAGuard guard(device_);
  C10_CUDA_CHECK(cudaStreamSynchronize(stream_));
}

bool CUDAStream::query() const {
  const CUDAGuard guard(device_);
  return is_done(cudaStreamQuery(stream_));
}

CUDAStream getCurrentCUDAStream(DeviceIndex device) {
  void* stream;
  device = or_current(device);
  KEEL_CUDA_SHIM(aoti_torch_get_current_cuda_stream, device, &stream);
  return {static_cast<cudaStream_t>(stream), device};
}

CUDAStream getStreamFromPool(bool high_priority, DeviceIndex device) {
  void* stream;
  device = or_current(device);
  KEEL_CUDA_SHIM(torch_get_cuda_stream_from_pool, high_priority, device, &stream);
  return {static_cast<cudaStream_t>(stream), device};
}

void setCurrentCUDAStream(CUDAStream stream) {
  KEEL_CUDA_SHIM(torch_set_current_cuda_stream, stream.stream(), stream.device_index());
}

}  // namespace c10::cuda

namespace c10 {
namespace {
std::mutex allocations_lock;
auto& allocations() {
  static auto& all = *new std::unordered_map<void*, DataPtr>;
  return all;
}
}  // namespace

void* Allocator::raw_allocate(size_t bytes) const {
  DataPtr made = allocate(bytes);
  void* pointer = made.get();
  const std::lock_guard lock(allocations_lock);
  allocations()[pointer] = std::move(made);
  return pointer;
}

void Allocator::raw_deallocate(void* pointer) const {
  const std::lock_guard lock(allocations_lock);
  allocations().erase(pointer);
}

}  // namespace c10

namespace at::cuda {

cudaDeviceProp* getDeviceProperties(DeviceIndex device) {
  static std::mutex guard;
  static std::map<DeviceIndex, cudaDeviceProp> known;
  if (device < 0) device = current_device();
  const std::lock_guard lock(guard);
  if (!known.count(device)) {
    cudaDeviceProp found;
    C10_CUDA_CHECK(cudaGetDeviceProperties(&found, device));
    known[device] = found;
  }
  return &known[device];
}

cublasContext* getCurrentCUDABlasHandle() {
  void* handle;
  KEEL_CUDA_SHIM(torch_get_current_cuda_blas_handle, &handle);
  return static_cast<cublasContext*>(handle);
}

// torch has no shim for its own, so each thread makes one for each device, with torch's cuSPARSE.
cusparseContext* getCurrentCUDASparseHandle() {
  using keel::compat::find_shim;
  static auto* create = find_shim<int(cusparseContext**)>("cusparseCreate", "libtorch_cuda.so");
  static auto* set_stream =
      find_shim<int(cusparseContext*, cudaStream_t)>("cusparseSetStream", "libtorch_cuda.so");
  TORCH_CHECK(create && set_stream, "this needs a torch that was built with cuSPARSE");
  thread_local std::map<DeviceIndex, cusparseContext*> handles;
  cusparseContext*& handle = handles[current_device()];
  if (!handle) TORCH_CUDASPARSE_CHECK(create(&handle));
  TORCH_CUDASPARSE_CHECK(set_stream(handle, getCurrentCUDAStream()));
  return handle;
}

void CUDAEvent::record(const CUDAStream& stream) {
  const CUDAGuard guard(stream.device());
  if (!event_) {
    cudaEvent_t made;
    C10_CUDA_CHECK(cudaEventCreateWithFlags(&made, flags_));
    event_.reset(made, cudaEventDestroy);
  }
  C10_CUDA_CHECK(cudaEventRecord(event(), stream));
}

void CUDAEvent::block(const CUDAStream& stream) const {
  const CUDAGuard guard(stream.device());
  if (event_) C10_CUDA_CHECK(cudaStreamWaitEvent(stream, event(), 0));
}

void CUDAEvent::synchronize() const {
  if (event_) C10_CUDA_CHECK(cudaEventSynchronize(event()));
}

bool CUDAEvent::query() const { return !event_ || c10::cuda::is_done(cudaEventQuery(event())); }

float CUDAEvent::elapsed_time(const CUDAEvent& end) const {
  float milliseconds;
  C10_CUDA_CHECK(cudaEventElapsedTime(&milliseconds, event(), end));
  return milliseconds;
}

Generator detail::getDefaultCUDAGenerator(DeviceIndex device) {
  Context::lazyInitCUDA();
  const py::object all = py::detail::of_torch("cuda.default_generators");
  return Generator(all[int{device < 0 ? current_device() : device}]);
}

}  // namespace at::cuda

std::pair<uint64_t, uint64_t> at::CUDAGeneratorImpl::philox_engine_inputs(uint64_t increment) {
  const py::object& python = generator_.python();
  const auto offset = python.attr("get_offset")().cast<uint64_t>();
  // Philox gives four numbers at a time.
  python.attr("set_offset")(offset + round_up<uint64_t>(increment, 4));
  return {current_seed(), offset};
}
