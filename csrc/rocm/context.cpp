#include "rocm/context.h"

#include <keel/path_cap.h>

#include <keel/gpu_targets.h>

#include "gpu/devices.h"

namespace torchkeel::rocm {
namespace {

gpu::Device<Path> inspect(int device) {
  hipDeviceProp_t properties{};
  gpu::check(hipGetDeviceProperties(&properties, device), "reading the GPU's properties");
  keel::require_code(properties.name, properties.gcnArchName);
  return {properties.multiProcessorCount, int(properties.maxSharedMemoryPerMultiProcessor),
          keel::has_code("cdna2", properties.gcnArchName) ? Path::kCk : Path::kPortable,
          /*launches_early=*/false,
          /*flushes_fp16=*/keel::processor_of(properties.gcnArchName) == "gfx90a"};
}

}  // namespace

Context make_context(int device, void* stream, gpu::Allocator allocator) {
  const Path cap = static_cast<Path>(keel::path_cap("TORCHKEEL_ROCM", kPathNames));
  return gpu::make_context<Context>(device, stream, allocator, cap, inspect);
}

}  // namespace torchkeel::rocm
