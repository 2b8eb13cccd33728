// The words of CUDA that the kernels in gpu/ use, in SYCL. A block is a work-group, and threads
// exchange values within sub-groups of 16.
#pragma once

#include <math.h>
#include <string.h>

#include <sycl/ext/intel/experimental/grf_size_properties.hpp>

#include "common/dtype.h"
#include "xpu/queue.h"

#define __global__
#define __device__
#define __forceinline__ inline __attribute__((always_inline))
#define __noinline__
#define __launch_bounds__(...)

#define threadIdx ::torchkeel::gpu::as_dim3(::torchkeel::gpu::work_group().get_local_id())
#define blockDim ::torchkeel::gpu::as_dim3(::torchkeel::gpu::work_group().get_local_range())
#define blockIdx ::torchkeel::gpu::as_dim3(::torchkeel::gpu::work_group().get_group_id())
#define gridDim ::torchkeel::gpu::as_dim3(::torchkeel::gpu::work_group().get_group_range())

// Device code can't call through a pointer, so a kernel is known by a lambda's type.
#define TK_KERNEL(...) [](const auto&... arguments) TK_INLINE_LAMBDA { __VA_ARGS__(arguments...); }
#define TK_SHARED(name, ...)                                            \
  auto& name = *static_cast<std::add_pointer_t<__VA_ARGS__>>(           \
      sycl::ext::oneapi::group_local_memory_for_overwrite<__VA_ARGS__>( \
          ::torchkeel::gpu::work_group())                               \
          .get())
// The driver compiles a kernel while its first call waits, and takes more than linear time for it.
#define TK_UNROLL_LONG _Pragma("nounroll")

namespace torchkeel::gpu {

struct dim3 {
  unsigned x, y, z;

  constexpr dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}
};

// In SYCL it is the last dimension that varies fastest.
template <class Triple>
__forceinline__ dim3 as_dim3(const Triple& values) {
  return dim3(values[2], values[1], values[0]);
}

inline sycl::range<3> as_range(dim3 sizes) { return {sizes.z, sizes.y, sizes.x}; }

__forceinline__ sycl::group<3> work_group() {
  return sycl::ext::oneapi::this_work_item::get_work_group<3>();
}

__forceinline__ void __syncthreads() { sycl::group_barrier(work_group()); }

__forceinline__ bool __syncthreads_or(bool flag) { return sycl::any_of_group(work_group(), flag); }

template <class T>
__forceinline__ T __shfl_xor(T value, int mask) {
  return sycl::permute_group_by_xor(sycl::ext::oneapi::this_work_item::get_sub_group(), value,
                                    mask);
}

__forceinline__ uint32_t __float_as_uint(float x) { return sycl::bit_cast<uint32_t>(x); }
__forceinline__ float __uint_as_float(uint32_t x) { return sycl::bit_cast<float>(x); }

// Always the most that a launch may ask for. The extension that sizes it launch by launch can't be
// recorded in a graph.
inline constexpr int kLaunchMemoryBytes = 48 << 10;

template <class T>
__forceinline__ T* launch_memory() {
  TK_SHARED(memory, T[kLaunchMemoryBytes / sizeof(T)]);
  return memory;
}

// A kernel whose sub-groups get 256 registers, twice the usual number. Not every GPU can.
template <class Kernel>
struct ManyRegisters : Kernel {};
template <class Kernel>
ManyRegisters(Kernel) -> ManyRegisters<Kernel>;

template <class Kernel>
inline constexpr bool kHasManyRegisters = false;
template <class Kernel>
inline constexpr bool kHasManyRegisters<ManyRegisters<Kernel>> = true;

namespace syclex = sycl::ext::oneapi::experimental;

template <class Call, bool kManyRegisters>
struct KernelObject {
  Call call;

  void operator()(sycl::nd_item<3> item) const {
    // The host's compiler would otherwise make a copy of each kernel, which nothing calls.
#if defined(__SYCL_DEVICE_ONLY__)
    call(item);
#endif
  }

  auto get(syclex::properties_tag) const {
    constexpr auto kSubGroups = syclex::sub_group_size<xpu::kSubGroupSize>;
    if constexpr (kManyRegisters) {
      return syclex::properties{kSubGroups, sycl::ext::intel::experimental::grf_size<256>};
    } else {
      return syclex::properties{kSubGroups};
    }
  }
};

template <class Kernel, class... Arguments>
void launch_kernel(Kernel kernel, dim3 grid, dim3 block, int shared_bytes, const Context& context,
                   const Arguments&... arguments) {
  KEEL_CHECK(shared_bytes <= kLaunchMemoryBytes, "torchkeel: a kernel asks for ", shared_bytes,
             " bytes of shared memory, and has ", kLaunchMemoryBytes, ". Please report this.");
  auto call = [kernel, arguments...](auto) TK_INLINE_LAMBDA { kernel(arguments...); };
  const sycl::nd_range<3> range(as_range(grid) * as_range(block), as_range(block));
  xpu::checked("launching a kernel", [&] {
    xpu::queue_of(context.stream)
        .parallel_for(range, KernelObject<decltype(call), kHasManyRegisters<Kernel>>{call});
  });
}

}  // namespace torchkeel::gpu
