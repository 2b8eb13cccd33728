#include "xpu/context.h"

#include <keel/path_cap.h>

#include <algorithm>

#include "gpu/devices.h"
#include "xpu/queue.h"

namespace torchkeel::xpu {
namespace {

namespace info = sycl::info::device;

// The GPUs whose matrix engines and block loads SYCL-TLA's Xe kernels are written for.
bool runs_xe_kernels(sycl::device device) {
  using Architecture = sycl::ext::oneapi::experimental::architecture;
  for (const Architecture architecture :
       {Architecture::intel_gpu_pvc, Architecture::intel_gpu_bmg_g21,
        Architecture::intel_gpu_bmg_g31}) {
    if (device.ext_oneapi_architecture_is(architecture)) return true;
  }
  return false;
}

// An Intel GPU's compute units are its vector engines, of which several share a work-group.
int cores_of(const sycl::device& device) {
  const int units = device.get_info<info::max_compute_units>();
  if (!device.has(sycl::aspect::ext_intel_gpu_eu_count_per_subslice)) return units;
  const int each = device.get_info<sycl::ext::intel::info::device::gpu_eu_count_per_subslice>();
  return ceil_div(units, greater(each, 1));
}

gpu::Device<Path> inspect(const sycl::device& device) {
  const std::vector<size_t> sizes = device.get_info<info::sub_group_sizes>();
  KEEL_CHECK(std::count(sizes.begin(), sizes.end(), kSubGroupSize) > 0, keel::kUnsupported,
             "the xpu backend needs sub-groups of ", kSubGroupSize, ", which the ",
             device.get_info<info::name>(), " lacks. Use another device.");
  // On a GPU the device-agnostic loop has no use but to tell a fault of the Xe loop from another.
  const Path best = device.is_cpu()           ? Path::kAgnostic
                    : runs_xe_kernels(device) ? Path::kXe
                                              : Path::kPortable;
  return {cores_of(device), int(device.get_info<info::local_mem_size>()), best, false};
}

}  // namespace

Context make_context(int device, gpu::Stream queue, gpu::Allocator allocator) {
  const auto cap = static_cast<Path>(keel::path_cap("TORCHKEEL_XPU", kPathNames));
  return gpu::make_context<Context>(device, queue, allocator, cap, [&](int) {
    return checked("reading the GPU's properties",
                   [&] { return inspect(queue_of(queue).get_device()); });
  });
}

void require_type(DType dtype, const gpu::Context& context) {
  if (dtype != DType::kFp64) return;
  const sycl::device device = queue_of(context.stream).get_device();
  KEEL_CHECK(device.has(sycl::aspect::fp64), keel::kUnsupported, "the ",
             device.get_info<info::name>(),
             " has no float64 arithmetic. Convert the tensors with .float(), or use the CPU.");
}

}  // namespace torchkeel::xpu

void torchkeel::gpu::fill_with_zeros(void* memory, size_t bytes, Stream stream) {
  xpu::checked("clearing a workspace", [&] { xpu::queue_of(stream).memset(memory, 0, bytes); });
}
