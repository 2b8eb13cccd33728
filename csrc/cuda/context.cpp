#include "cuda/context.h"

#include <keel/gpu_targets.h>

#include <map>
#include <mutex>
#include <set>

#include "common/math.h"
#include "common/path_cap.h"

namespace torchkeel::cuda {
namespace {

struct Gpu {
  int multiprocessors, shared_bytes;
  Path best;
  bool launches_early;
};

Gpu inspect(int device) {
  cudaDeviceProp properties{};
  gpu::check(cudaGetDeviceProperties(&properties, device), "reading the GPU's properties");
  const int capability = properties.major * 10 + properties.minor;
  keel::require_code(properties.name, capability);
  const Path best = keel::has_code("sm_90a", capability)  ? Path::kSm90
                    : keel::has_code("sm_80", capability) ? Path::kSm80
                                                          : Path::kPortable;
  // Only sm_90a code is sure to hold the wait, and older drivers can't capture such a launch.
  int driver = 0;
  gpu::check(cudaDriverGetVersion(&driver), "reading the driver's version");
  return {properties.multiProcessorCount, int(properties.sharedMemPerMultiprocessor), best,
          best == Path::kSm90 && driver >= 12030};
}

std::mutex cache_mutex;

Gpu describe(int device) {
  static std::map<int, Gpu> known;
  const std::lock_guard lock(cache_mutex);
  auto found = known.find(device);
  return (found != known.end() ? found : known.emplace(device, inspect(device)).first)->second;
}

}  // namespace

Context make_context(int device, void* stream, gpu::Allocator allocator) {
  // This library has a runtime of its own, and torch's guard may have left a new thread, such as
  // autograd's, with no current context.
  gpu::check(cudaSetDevice(device), "selecting the GPU");
  const Gpu gpu = describe(device);
  const Path cap = static_cast<Path>(path_cap("TORCHKEEL_CUDA", kPathNames));
  return {{static_cast<gpu::Stream>(stream), allocator, device, gpu.multiprocessors,
           gpu.shared_bytes, gpu.launches_early},
          lesser(gpu.best, cap)};
}

void allow_shared_memory(const void* kernel, int bytes, const gpu::Context& context) {
  static std::set<std::pair<const void*, int>> allowed;
  const std::lock_guard lock(cache_mutex);
  if (allowed.count({kernel, context.device})) return;
  gpu::check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, bytes),
             "reserving shared memory");
  allowed.emplace(kernel, context.device);
}

}  // namespace torchkeel::cuda
