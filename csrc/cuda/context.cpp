#include "cuda/context.h"

#include <keel/path_cap.h>

#include <keel/gpu_targets.h>

#include <algorithm>
#include <cstdlib>
#include <mutex>
#include <set>

#include "gpu/devices.h"

namespace torchkeel::cuda {
namespace {

// Whether the driver's setting `name` is on, or where that is unset, its older spelling.
bool is_on(const char* name, const char* older_name) {
  const char* value = std::getenv(name);
  if (value == nullptr) value = std::getenv(older_name);
  return value != nullptr && std::atoi(value) != 0;
}

// As keel::has_code, but the driver can be told to ignore all machine code, or all PTX.
bool has_usable_code(std::string_view needs, int capability) {
  const bool only_ptx = is_on("CUDA_FORCE_PTX_JIT", "CUDA_FORCE_JIT");
  const bool no_ptx = is_on("CUDA_DISABLE_PTX_JIT", "CUDA_DISABLE_JIT");
  return std::any_of(keel::kGpuTargets.begin(), keel::kGpuTargets.end(), [&](auto target) {
    const bool ignored = target.front() == 'c' ? no_ptx : only_ptx;
    return !ignored && keel::has_code(needs, capability, {target});
  });
}

gpu::Device<Path> inspect(int device) {
  cudaDeviceProp properties{};
  gpu::check(cudaGetDeviceProperties(&properties, device), "reading the GPU's properties");
  const int capability = properties.major * 10 + properties.minor;
  keel::require_code(properties.name, capability);
  KEEL_CHECK(has_usable_code("", capability), keel::kUnsupported,
             "all of this build's code for the ", properties.name,
             " is of a kind that CUDA_FORCE_PTX_JIT or CUDA_DISABLE_PTX_JIT ",
             "makes the driver ignore. Unset that, or install a build whose GPU targets include ",
             "both sm_", capability, " and compute_", capability, ".");
  const Path best = has_usable_code("sm_90a", capability)  ? Path::kSm90
                    : has_usable_code("sm_80", capability) ? Path::kSm80
                    : has_usable_code("sm_75", capability) ? Path::kSm75
                                                           : Path::kPortable;
  // Only sm_90a code is sure to hold the wait, and older drivers can't capture such a launch.
  int driver = 0;
  gpu::check(cudaDriverGetVersion(&driver), "reading the driver's version");
  return {properties.multiProcessorCount, int(properties.sharedMemPerMultiprocessor), best,
          best == Path::kSm90 && driver >= 12030};
}

}  // namespace

Context make_context(int device, void* stream, gpu::Allocator allocator) {
  const Path cap = static_cast<Path>(keel::path_cap("TORCHKEEL_CUDA", kPathNames));
  return gpu::make_context<Context>(device, stream, allocator, cap, inspect);
}

void allow_shared_memory(const void* kernel, int bytes, const gpu::Context&) {
  // Each CUDA context has its own copy of the setting, and a GPU can have several.
  const std::pair key{kernel, gpu::current_context()};
  static std::set<std::remove_const_t<decltype(key)>> allowed;
  static std::mutex mutex;
  const std::lock_guard lock(mutex);
  if (allowed.count(key)) return;
  gpu::check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, bytes),
             "reserving shared memory");
  allowed.insert(key);
}

}  // namespace torchkeel::cuda
