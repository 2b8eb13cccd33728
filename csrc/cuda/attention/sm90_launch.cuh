// Starts an sm_90a attention kernel. Its blocks are persistent, one or two to a multiprocessor.
#pragma once

#include <numeric>

#include "cuda/attention/sm90_loaders.cuh"
#include "cuda/attention/sm90_widening.cuh"

namespace torchkeel::cuda::sm90 {

// The body of a kernel. Each warp that computes calls `consume(pipeline, its number)`.
template <class T, class P, class Consume>
__device__ __forceinline__ void run(const AttentionLaunch& launch, const AttentionMaps& maps,
                                    Consume consume) {
  P& shared = shared_storage<P>();
  if (threadIdx.x == 0) {
    shared.ring.init(P::kConsumerWarps, P::kWidens ? 128 : shared.ring.kArrivals);
    shared.own_ring.init(P::kConsumerWarps), shared.queue.init(P::kWidens ? 7 : 3);
    for (int i = 0; i < P::kSlots && P::kWidens; ++i) shared.arrived[i].init(1);
    cutlass::arch::fence_barrier_init();
  }
  // Each would otherwise be read from memory only once its first copy is known.
  if (threadIdx.x / 4 == 8 && (threadIdx.x % 4 != 1 || P::kOwnTensors == 2 || P::kStagesOutput))
    cute::prefetch_tma_descriptor((threadIdx.x & 2 ? maps.streamed : maps.own) + threadIdx.x % 2);
  // Chunks that lie wholly past a head size are never loaded, and must read as zeros.
  if (launch.p.head_size <= P::kHead - 64 && threadIdx.x < 32 * P::kConsumerWarps) {
    auto* all = reinterpret_cast<uint4*>(shared.memory);
    for (int i = threadIdx.x; i < P::kTileBytes / 16; i += 32 * P::kConsumerWarps) all[i] = {};
    cute::tma_store_fence();
  }
  if constexpr (P::kOwnsKeys) __syncthreads();
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
  if constexpr (!P::kOwnsKeys) {
    if (warp != P::kConsumerWarps + kSchedules) await_group<P::kThreads - 32>(0);
    if (warp == 0) signal_group<64>(kSetUp);
  }
  // Two warpgroups have all the registers that they can address.
  constexpr bool kSharesOut = P::kThreads * P::kResident > 256;
  if (warp >= P::kConsumerWarps) {
    if constexpr (kSharesOut) cutlass::arch::warpgroup_reg_dealloc<P::kLoaderRegisters>();
    const int job = warp - P::kConsumerWarps;
    if constexpr (P::kWidens) {
      if (job >= 4) return widen_slots<T>(shared, launch.p.bytes);
    }
    Loaders<P> loaders{shared, launch, maps};
    job == kSchedules ? loaders.schedule() : job < 2 ? loaders.stream(job) : loaders.load_own();
  } else {
    if constexpr (kSharesOut) cutlass::arch::warpgroup_reg_alloc<P::kConsumerRegisters>();
    consume(shared, warp);
  }
}

inline bool is_dense_and_causal(const AttentionProblem& p) {
  return p.right == 0 && p.left == kMostRows && !p.q_starts;
}

// Whether a causal mask hides about half of each sequence's pairs.
inline bool is_triangle(const AttentionProblem& p) {
  return is_dense_and_causal(p) && p.k_rows <= p.q_rows + 64;
}

// The keys that an average query sees. Packed sequences differ in length, and the longer ones have
// most of the work, so a causal mask takes nothing off theirs.
inline double mean_seen(const AttentionProblem& p) {
  const double hidden = is_dense_and_causal(p) ? lesser(mean_queries(p), mean_keys(p)) / 2 : 0;
  return lesser(mean_keys(p) - hidden, 1.0 * p.left + p.right);
}

inline CUtensorMap rows_map(const AttentionProblem& p, const Heads& tensor, int width, bool keys,
                            int box_rows, Clips clips = Clips::kLast) {
  const bool paged = keys && p.pages;
  const int items = paged ? p.page_count : keys ? p.k_items : p.q_starts ? 1 : p.batch;
  const int rows = paged ? p.page_size : keys ? p.k_rows : p.q_rows;
  return ragged_tensor_map(
      tensor.data, width, {rows, tensor.row / 2}, box_rows,
      {{keys ? p.kv_heads : p.heads, tensor.head / 2}, {items, tensor.item / 2}}, clips);
}

inline CUtensorMap side_map(const AttentionLaunch& launch, bool keys, int tensor, int box_rows,
                            Clips clips = Clips::kLast) {
  // The copy engine takes two bytes for one number.
  const int width = launch.p.width(tensor) / (keys && launch.p.has_bytes() ? 2 : 1);
  return rows_map(launch.p, sm80::side_of(launch, keys, tensor), width, keys, box_rows, clips);
}

// There are `works`, or with a plan at most so many.
template <class P>
void start(void (*kernel)(AttentionLaunch, AttentionMaps), AttentionLaunch launch, int works,
           const Context& context) {
  static_assert(P::kResident * (sizeof(P) + 1024) <= 228 * 1024);
  const AttentionProblem& p = launch.p;
  const int blocks = lesser(works, P::kResident * context.multiprocessors);
  if (!P::kOwnsKeys && launch.tiling.fold() == 1 && !p.mask) launch.tiling.shorten_first(64);
  launch.tiling.close_with(2 * blocks);
  AttentionMaps maps{};
  maps.box_rows = p.pages ? std::gcd(p.page_size, P::kStep) : P::kStep;
  for (int t = 0; t < 2; ++t) {
    if (t < P::kOwnTensors) maps.own[t] = side_map(launch, P::kOwnsKeys, t, P::kRows);
    maps.streamed[t] = side_map(launch, !P::kOwnsKeys, t, maps.box_rows);
  }
  if (p.pages && p.left < kMostRows) {
    launch.tiling.align_blocks(maps.box_rows);
    for (int t = 0; t < 2; ++t)
      maps.late[t] = side_map(launch, true, t, maps.box_rows, Clips::kFirst);
  }
  if (P::kStagesOutput) maps.own[1] = rows_map(p, p.out, p.value_size, false, 16);
  // Short tiles are drawn ahead, before it shows which block is free. So where the longest come
  // first, the blocks take a second round in reverse.
  const bool is_sorted = p.batch == 1 && launch.tiling.is_simple() && mean_keys(p) <= 1024;
  if (launch.plan) {
    maps.counter = reinterpret_cast<unsigned*>(&launch.plan[p.parts()].splits);
  } else if (P::kIsOrdered || works > (is_sorted ? 2 : 1) * blocks) {
    maps.counter = work_counter(context);
  }
  launch_blocks(kernel, blocks, P::kThreads, sizeof(P), context, launch, maps);
}

}  // namespace torchkeel::cuda::sm90
