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

template <Family kFamily>
__global__ void __launch_bounds__(kThreads)
    guard_kernel(const AttentionProblem p, const Results all) {
  const bool takes_starts = p.q_starts && blockIdx.x == 0;
  Sequence s = p.sequence(blockIdx.x);
  bool is_bad = false;
  if (takes_starts) {
    for (int i = threadIdx.x; i <= p.batch; i += kThreads) is_bad |= is_bad_start(p, i);
  } else {
    is_bad = has_bad_bounds(p, s) || has_bad_length(p, blockIdx.x) ||
             find_bad_page(p, s, rows_in_use(p, s), threadIdx.x, kThreads) >= 0;
  }
  is_bad = sync_any(is_bad);
  await_predecessor();
  if (!is_bad) return;
  if (takes_starts || kFamily == Family::kBackward) {
#pragma unroll
    for (const auto& result : all.at) spoil(result.data, result.bytes);
    return;
  }
  s = p.stored(blockIdx.x);
  const int64_t size = size_of(p.dtype), precise = greater(size, 4);
  spoil(row_at(p.out, s.q, 0, 0), s.q.length * size * p.heads * p.value_size);
  for (int head = 0; head < p.heads; ++head) {
    spoil(static_cast<char*>(p.lse) + p.lse_index(s, 0, head) * precise, s.q.length * precise);
  }
}

}  // namespace faults

template <Family kFamily>
void guard(const AttentionProblem& p, const Results& all, const Context& context) {
  const bool has_cache = p.pages || p.cache_ends || p.cache_begins || p.cache_items;
  const int blocks = (p.q_starts ? 1 : 0) + (has_cache || may_have_bad_lengths(p) ? p.batch : 0);
  if (blocks == 0 || all.at[0].bytes + all.at[1].bytes == 0) return;
  launch_early(TK_KERNEL(faults::guard_kernel<kFamily>), dim3(blocks), faults::kThreads, 0, context,
               p, all);
}

}  // namespace torchkeel::gpu
