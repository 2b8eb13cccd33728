// What a CUDA kernel is given besides its problem: the path to take, a stream and an allocator.
#pragma once

#include "gpu/runtime.h"

namespace torchkeel::cuda {

enum class Path { kPortable, kSm75, kSm80, kSm90 };
inline constexpr const char* kPathNames[] = {"portable", "sm75", "sm80", "sm90"};

struct Context : gpu::Context {
  // The best path that this build has for this GPU, and that TORCHKEEL_CUDA allows.
  Path path;
};

// Raises if the build has no code for the GPU.
Context make_context(int device, void* stream, gpu::Allocator allocator);

// Whether L2 should evict first what a call reads only once, `bytes` in all. That spares it writing
// back what earlier kernels left there, which on an H100 is up to a tenth of a short call. But it
// lowers the bandwidth by 4% while such lines remain.
inline bool gains_by_evicting_first(double bytes) { return bytes < 200e6; }

// Lets `kernel` use more than the default 48 KB of shared memory on the context's GPU.
void allow_shared_memory(const void* kernel, int bytes, const gpu::Context& context);

}  // namespace torchkeel::cuda
