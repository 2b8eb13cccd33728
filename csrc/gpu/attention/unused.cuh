// Writes the results of the rows that follow a sequence's used ones: zeros, and an empty softmax.
#pragma once

#include "gpu/attention/rows.h"
#include "gpu/convert.cuh"
#include "gpu/launch.cuh"

namespace torchkeel::gpu {
namespace unused {

// Up to kSlices blocks take each sequence, and their warps take its rows in turn.
constexpr int kThreads = 256, kSlices = 64, kLanes = 32;

__device__ __forceinline__ void clear(const Heads& tensor, const Extent& rows, int heads,
                                      int bytes) {
  const int64_t count = int64_t{rows.length} * heads;
  const int first = (blockIdx.y * kThreads + threadIdx.x) / kLanes;
  for (int64_t i = first; i < count; i += gridDim.y * (kThreads / kLanes)) {
    auto* to = reinterpret_cast<uint16_t*>(row_at(tensor, rows, i / heads, i % heads));
    for (int d = threadIdx.x % kLanes; d < bytes / 2; d += kLanes) to[d] = 0;
  }
}

template <Family kFamily, class Real>
__global__ void __launch_bounds__(kThreads)
    kernel(const AttentionProblem p, const AttentionGradients g) {
  const Sequence s = p.unused(p.part_of(blockIdx.x));
  const int size = size_of(p.dtype);
  if constexpr (kFamily == Family::kBackward) {
    clear(g.q, s.q, p.heads, p.head_size * size);
    clear(g.k, s.k, p.kv_heads, p.head_size * size);
    clear(g.v, s.k, p.kv_heads, p.value_size * size);
  } else {
    clear(p.out, s.q, p.heads, p.value_size * size);
    const int64_t count = int64_t{s.q.length} * p.heads;
    for (int64_t i = blockIdx.y * kThreads + threadIdx.x; i < count; i += gridDim.y * kThreads) {
      write_no_softmax<Real>(p, p.lse_index(s, i % s.q.length, i / s.q.length));
    }
  }
}

}  // namespace unused

template <Family kFamily>
void clear_unused(const AttentionProblem& p, const AttentionGradients& g, const Context& context) {
  if (p.batch == 0 || !(p.q_used || (p.k_used && kFamily == Family::kBackward))) return;
  const dim3 grid(p.batch, clamped(8 * context.multiprocessors / p.batch, 1, unused::kSlices));
  auto launch = [&](auto real) {
    launch_kernel(TK_KERNEL(unused::kernel<kFamily, decltype(real)>), grid, unused::kThreads, 0,
                  context, p, g);
  };
  if constexpr (kFamily == Family::kBackward) {
    launch(float{});  // It writes only zeros, which are alike in every type.
  } else {
    with_accumulator(p.dtype, launch);
  }
}

}  // namespace torchkeel::gpu
