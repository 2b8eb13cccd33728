// Turns the results that a bad index has touched into NaN, after the kernels that wrote them.
//
// A block takes one sequence. One more takes the starts of sequences that lie end to end. Where one
// of those is bad, no row's sequence is known, and all results become NaN. So do all gradients for
// any fault, since sequences share those of a bias and of sinks.
#pragma once

#include "common/attention/faults.h"
#include "gpu/attention/rows.h"
#include "gpu/convert.cuh"
#include "gpu/early_launch.cuh"

namespace torchkeel::gpu {
namespace faults {

constexpr int kThreads = 256;

// With every bit set, a number of any type is NaN.
__device__ __forceinline__ void spoil(void* data, int64_t bytes) {
  for (int64_t i = threadIdx.x; i < bytes / 2; i += kThreads) {
    static_cast<uint16_t*>(data)[i] = 0xffff;
  }
}

// Whether a block finds a fault in what it takes, as number `index` of `blocks_for`.
__device__ __forceinline__ bool finds(const AttentionProblem& p, int index, int threads) {
  bool is_bad = false;
  if (p.q_starts && index == 0) {
    for (int i = threadIdx.x; i <= p.batch; i += threads) is_bad |= is_bad_start(p, i);
  } else if (threadIdx.x == 0 || p.pages) {
    const Sequence s = p.sequence(index);
    is_bad = (threadIdx.x == 0 && (has_bad_bounds(p, s) || has_bad_length(p, index))) ||
             find_bad_page(p, s, rows_in_use(p, s), threadIdx.x, threads) >= 0;
  }
  return sync_any(is_bad);
}

// What such a fault touches in forward, by a block of kThreads.
__device__ __forceinline__ void spoil_outputs(const AttentionProblem& p, int index) {
  const int64_t size = size_of(p.dtype), precise = greater(size, 4);
  if (p.q_starts && index == 0) {
    spoil(p.out.data, p.lse_count() * p.value_size * size);
    return spoil(p.lse, p.lse_count() * precise);
  }
  const Sequence s = p.stored(index);
  spoil(row_at(p.out, s.q, 0, 0), s.q.length * size * p.heads * p.value_size);
  for (int head = 0; head < p.heads; ++head) {
    spoil(static_cast<char*>(p.lse) + p.lse_index(s, 0, head) * precise, s.q.length * precise);
  }
}

inline int blocks_for(const AttentionProblem& p) {
  const bool has_cache = p.pages || p.cache_ends || p.cache_begins || p.cache_items;
  return (p.q_starts ? 1 : 0) + (has_cache || may_have_bad_lengths(p) ? p.batch : 0);
}

template <Family kFamily>
__global__ void __launch_bounds__(kThreads)
    guard_kernel(const AttentionProblem p, const Results all) {
  const bool is_bad = finds(p, blockIdx.x, kThreads);
  await_predecessor();
  if (!is_bad) return;
  if constexpr (kFamily == Family::kBackward) {
#pragma unroll
    for (const auto& result : all.at) spoil(result.data, result.bytes);
  } else {
    spoil_outputs(p, blockIdx.x);
  }
}

}  // namespace faults

template <Family kFamily>
void guard(const AttentionProblem& p, const Results& all, const Context& context) {
  const int blocks = faults::blocks_for(p);
  int64_t written = p.lse_count();
  for (const auto& result : all.at) written += result.bytes;
  if (blocks == 0 || written == 0) return;
  launch_early(TK_KERNEL(faults::guard_kernel<kFamily>), dim3(blocks), faults::kThreads, 0, context,
               p, all);
}

}  // namespace torchkeel::gpu
