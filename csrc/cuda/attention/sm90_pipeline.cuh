// How tiles reach the sm_90a attention kernels, forward and backward alike.
//
// One persistent block runs on each multiprocessor. A producer warp draws work from a counter,
// loads the owned rows, and streams the other side's two tensors in turn through one ring of slots.
// Each of the other warpgroups computes 64 of the owned rows. Ragged tensor maps clip every copy at
// its sequence's end, so whatever lies past it never reaches a product.
#pragma once

#include <numeric>

#include "cuda/attention/fragments.cuh"
#include "cuda/context.h"
#include "cuda/hopper.cuh"

namespace torchkeel::cuda::sm90 {

struct AttentionMaps {
  CUtensorMap own[2], streamed[2];
  int box_rows;  // of the streamed tensors; with pages, no box crosses one
  unsigned* counter;
};

template <int kHead_, int kGroups_, int kStep_, int kOwnTensors_, bool kOwnsKeys_>
struct Pipeline {
  static constexpr int kHead = kHead_, kGroups = kGroups_, kStep = kStep_,
                       kOwnTensors = kOwnTensors_;
  static constexpr bool kOwnsKeys = kOwnsKeys_;
  static constexpr int kRows = 64 * kGroups, kConsumerWarps = 4 * kGroups,
                       kThreads = 128 * (kGroups + 1);
  static constexpr int kOwnBytes = kRows * kHead * 2, kSlotBytes = kStep * kHead * 2;
  static constexpr int kStatistics = kOwnsKeys ? kStep : 1;
  static constexpr int kSlots = lesser(8, int((225 * 1024 + 512 - kOwnTensors * kOwnBytes) /
                                              (kSlotBytes + kStatistics * sizeof(Statistics))));
  using Position = RingPosition<kSlots>;

  char own[kOwnTensors][kOwnBytes], slots[kSlots][kSlotBytes];
  alignas(16) Statistics statistics[kSlots][kStatistics];  // they travel with the queries
  Ring<kSlots> ring;
  Ring<1> own_ring;
  Work work;  // travels with the owned rows; `rows` is 0 once the work has run out

  __device__ auto own_rows(int tensor, int group) const {
    return SharedOperand<true, kRows>(own[tensor] + 64 * group * kChunkBytesPerRow);
  }

  // A slot as the right side of the product that gives scores, and of one that scores feed.
  __device__ auto as_columns(Position at) const {
    return SharedOperand<true, kStep>(slots[at.stage]);
  }
  __device__ auto as_terms(Position at) const {
    return SharedOperand<false, kStep>(slots[at.stage]);
  }

  // Waits for the next slot, and returns its place.
  __device__ __forceinline__ Position take(Position& next) {
    const Position at = next;
    ring.wait_filled(at);
    next.advance();
    return at;
  }

  template <bool kPaged, class Consume>
  __device__ __forceinline__ void run(const AttentionLaunch& launch, const AttentionMaps& maps,
                                      Consume consume) {
    if (threadIdx.x == 0) {
      ring.init(kConsumerWarps), own_ring.init(kConsumerWarps);
      cutlass::arch::fence_barrier_init();
    }
    // Chunks that lie wholly past the head size are never loaded, and must read as zeros.
    if (launch.p.head_size <= kHead - 64) {
      auto* all = reinterpret_cast<uint4*>(this);
      for (int i = threadIdx.x; i < (sizeof(own) + sizeof(slots)) / 16; i += kThreads) all[i] = {};
      cute::tma_store_fence();
    }
    __syncthreads();
    const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
    if (warp >= kConsumerWarps) {
      cutlass::arch::warpgroup_reg_dealloc<kGroups == 2 ? 40 : 32>();
      if (warp == kConsumerWarps) produce<kPaged>(launch, maps);
    } else {
      cutlass::arch::warpgroup_reg_alloc<kGroups == 2 ? 232 : 160>();
      consume(warp);
    }
  }

 private:
  template <bool kPaged>
  __device__ __forceinline__ void produce(const AttentionLaunch& launch,
                                          const AttentionMaps& maps) {
    const AttentionProblem& p = launch.p;
    const int lane = threadIdx.x % 32, chunks = ceil_div(p.head_size, 64);
    Position at;
    RingPosition<1> own_at;
    for (unsigned index = blockIdx.x; index < launch.tiling.count();) {
      Work w = launch.tiling.work(p, index);
      if (w.rows > 0) {
        if (kPaged && w.begin < w.end) w.begin -= w.begin % maps.box_rows;
        // The first step goes ahead of the owned rows, whose place is the last to come free.
        const int group = kOwnsKeys ? p.group() : 1;
        const int first_head = kOwnsKeys ? w.head * group : w.head / p.group();
        bool has_own = false;
        for (int head = first_head; head < first_head + group; ++head) {
          for (int first = w.begin; first < w.end; first += kStep) {
            load_step<kPaged>(launch, maps, w, first, head, chunks, at);
            if (!has_own) load_own(maps, w, chunks, own_at);
            has_own = true;
          }
        }
        if (!has_own) load_own(maps, w, 0, own_at);
      }
      if (maps.counter == nullptr) break;
      if (lane == 0) index = gridDim.x + atomicAdd(maps.counter, 1);
      index = __shfl_sync(~0u, index, 0);
    }
    load_own(maps, Work{}, 0, own_at);
  }

  __device__ __forceinline__ void load_own(const AttentionMaps& maps, const Work& w, int chunks,
                                           RingPosition<1>& at) {
    if (threadIdx.x % 32 == 0) {
      own_ring.wait_drained(at);
      work = w;
      Barrier& filled = own_ring.filled[0];
      filled.arrive_and_expect_tx(kOwnTensors * chunks * kRows * kChunkBytesPerRow);
      const Extent extent = kOwnsKeys ? w.s.k : w.s.q;
      const RaggedBox box(extent.begin + w.row, w.rows, kRows);
      for (int c = 0; c < chunks; ++c) {
#pragma unroll
        for (int t = 0; t < kOwnTensors; ++t) {
          load_box(maps.own[t], filled, own[t] + c * kRows * kChunkBytesPerRow, 64 * c, box.skip,
                   box.end, w.head, extent.item);
        }
      }
    }
    at.advance();
    __syncwarp();
  }

  template <bool kPaged>
  __device__ __forceinline__ void load_step(const AttentionLaunch& launch,
                                            const AttentionMaps& maps, const Work& w, int first,
                                            int head, int chunks, Position& at) {
    const AttentionProblem& p = launch.p;
    const int lane = threadIdx.x % 32, box_rows = kPaged ? maps.box_rows : kStep;
    // Each lane loads one box. Past the end it repeats the first, which is finite, and is masked.
    const int offset = lane * box_rows, position = first + offset < w.end ? first + offset : first;
    const Extent extent = kOwnsKeys ? w.s.q : w.s.k;
    const Slot slot =
        kPaged ? p.slot<Family::kPrefill>(w.s, position) : Slot{extent.item, extent.begin + first};
    const RaggedBox box(slot.row, w.end - (kPaged ? position : first), box_rows);
    Statistics known[ceil_div(kStatistics, 32)];
    if constexpr (kOwnsKeys) {
#pragma unroll
      for (int i = 0; i < kStep / 32; ++i) {
        known[i] =
            launch.statistics[p.lse_index(w.s, lesser(first + 32 * i + lane, w.end - 1), head)];
      }
    }
#pragma unroll
    for (int t = 0; t < 2; ++t, at.advance()) {
      ring.wait_drained(at);
      if (kOwnsKeys && t == 0) {
#pragma unroll
        for (int i = 0; i < kStatistics / 32; ++i) statistics[at.stage][32 * i + lane] = known[i];
        __syncwarp();
      }
      Barrier& filled = ring.filled[at.stage];
      if (lane == 0) filled.arrive_and_expect_tx(chunks * kStep * kChunkBytesPerRow);
      __syncwarp();
      for (int c = 0; c < chunks && offset < kStep; ++c) {
        load_box(maps.streamed[t], filled,
                 slots[at.stage] + (c * kStep + offset) * kChunkBytesPerRow, 64 * c, box.skip,
                 box.end, head, slot.item);
      }
      __syncwarp();
    }
  }
};

// Keeps the compiler from writing an operand's registers after the batch that reads them has begun.
template <int kCount>
__device__ __forceinline__ void fence(uint32_t (&operand)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) cute::warpgroup_fence_operand(operand[i]);
}

template <class Pipeline>
void launch(void (*kernel)(AttentionLaunch, AttentionMaps), const AttentionProblem& p,
            const AttentionGradients& g, const void* statistics, const Context& context) {
  const Tiling tiling(p, Pipeline::kOwnsKeys ? Owns::kKeys : Owns::kQueries, Pipeline::kRows, 1);
  auto map = [&](const Heads& tensor, bool keys, int box_rows) {
    const bool paged = keys && p.pages;
    const int items = paged ? p.page_count : keys ? p.k_items : p.q_starts ? 1 : p.batch;
    const int rows = paged ? p.page_size : keys ? p.k_rows : p.q_rows;
    return ragged_tensor_map(
        tensor.data, p.head_size, {rows, tensor.row / 2}, box_rows,
        {{keys ? p.kv_heads : p.heads, tensor.head / 2}, {items, tensor.item / 2}});
  };
  AttentionMaps maps{};
  maps.box_rows = p.pages ? std::gcd(p.page_size, Pipeline::kStep) : Pipeline::kStep;
  auto describe = [&](CUtensorMap* to, int count, bool keys, int box_rows) {
    to[0] = map(keys ? p.k : p.q, keys, box_rows);
    if (count > 1) to[1] = map(keys ? p.v : g.out, keys, box_rows);
  };
  describe(maps.own, Pipeline::kOwnTensors, Pipeline::kOwnsKeys, Pipeline::kRows);
  describe(maps.streamed, 2, !Pipeline::kOwnsKeys, maps.box_rows);

  const int blocks = lesser(tiling.count(), context.multiprocessors);
  if (tiling.count() > blocks) maps.counter = context.zeroed<unsigned>();
  allow_shared_memory(reinterpret_cast<const void*>(kernel), kSharedBytes<Pipeline>, context);
  kernel<<<blocks, Pipeline::kThreads, kSharedBytes<Pipeline>, context.stream>>>(
      {p, Scoring<float>(p), tiling, {}, g, static_cast<const Statistics*>(statistics)}, maps);
  gpu::check_launch();
}

}  // namespace torchkeel::cuda::sm90
