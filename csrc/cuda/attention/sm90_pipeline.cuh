// How tiles reach the sm_90a attention kernels, forward and backward alike.
//
// Blocks are persistent, one or two to a multiprocessor. Each warp of the last warpgroup has one
// job: one draws work from a counter, one loads the owned rows, and two stream the other side's two
// tensors, which take the slots of one ring in turn. Each other warpgroup computes 64 of the owned
// rows. Ragged tensor maps clip every copy at its sequence's end, so what lies past it reaches no
// product.
#pragma once

#include <numeric>

#include "cuda/attention/fragments.cuh"
#include "cuda/attention/tuned.h"
#include "cuda/context.h"
#include "cuda/hopper.cuh"

namespace torchkeel::cuda::sm90 {

struct AttentionMaps {
  CUtensorMap own[2], streamed[2];
  int box_rows;       // of the streamed tensors; with pages, no box crosses one
  unsigned* counter;  // that blocks draw further tiles from, if there are any
};

// Finds the sequences of tiles whose numbers only grow. A bisection takes longer than a short tile,
// so each lane of a warp keeps the end of one of the next 32.
class PartFinder {
 public:
  __device__ __forceinline__ int find(const AttentionLaunch& launch, int tile) {
    for (;;) {
      if (const uint32_t ahead = __ballot_sync(~0u, end_ > tile)) return first_ + __ffs(ahead) - 1;
      first_ += 32;
      const int next = lesser(first_ + int(threadIdx.x % 32) + 1, launch.p.parts());
      end_ = launch.tiling.first_tile(launch.p, next);
    }
  }

 private:
  int first_ = -32, end_ = 0;
};

// The head sizes of a side's two tensors: q and the output's gradient, or k and v.
template <int kHead_, int kValue_ = kHead_>
struct Widths {
  static constexpr int kHead = kHead_, kValue = kValue_;
};

template <class Sizes, int kGroups_, int kStep_, int kOwnTensors_, bool kOwnsKeys_,
          int kResident_ = 1>
struct Pipeline {
  static constexpr int kHead = Sizes::kHead, kValue = Sizes::kValue, kGroups = kGroups_,
                       kStep = kStep_, kOwnTensors = kOwnTensors_;
  static constexpr bool kOwnsKeys = kOwnsKeys_;
  static constexpr Owns kOwns = kOwnsKeys ? Owns::kKeys : Owns::kQueries;
  static constexpr int kResident = kResident_;  // blocks on a multiprocessor
  static constexpr int kRows = 64 * kGroups, kConsumerWarps = 4 * kGroups,
                       kThreads = 128 * (kGroups + 1);
  static constexpr int kOwnBytes = kRows * (kHead + (kOwnTensors - 1) * kValue) * 2;
  static constexpr int kPairBytes = kStep * (kHead + kValue) * 2;
  static constexpr int kStatistics = kOwnsKeys ? kStep : 1;
  // Small heads leave room to load the next tile's rows early.
  static constexpr int kOwnStages = kHead == 64 ? 2 : 1;
  // Slots of two sizes come in pairs, so that each always holds the same tensor.
  static constexpr int kSlots =
      lesser(10, int((228 * 1024 / kResident - 2560 - kOwnStages * kOwnBytes) /
                     (kPairBytes / 2 + kStatistics * sizeof(Statistics)))) &
      (kHead == kValue ? ~0 : ~1);
  static_assert(kSlots >= 4 && kValue <= kHead);
  static constexpr int kLoaderRegisters = kGroups * kResident == 2 ? 40 : 32;
  static constexpr int kConsumerRegisters = kResident == 2 ? 104 : kGroups == 4 ? 112 : 232;
  using Position = RingPosition<kSlots>;
  using OwnPosition = RingPosition<kOwnStages>;

  char own[kOwnStages][kOwnBytes], slots[kSlots * kPairBytes / 2];
  alignas(16) Statistics statistics[kSlots][kStatistics];  // they travel with the queries
  Ring<kSlots, kOwnsKeys> ring;
  Ring<kOwnStages> own_ring;
  Ring<1> queue;
  // For the loaders, and for the consumers, with the owned rows. `rows` is 0 once work has run out.
  Work queued, work[kOwnStages];

  __device__ char* own_tensor(OwnPosition at, int tensor) {
    return own[at.stage] + tensor * kRows * kHead * 2;
  }

  __device__ char* slot(Position at) {
    return slots + at.stage * (kPairBytes / 2) + at.stage % 2 * kStep * (kHead - kValue);
  }

  __device__ auto own_rows(OwnPosition at, int tensor, int group) {
    return SharedOperand<true, kRows>(own_tensor(at, tensor) + 64 * group * kChunkBytesPerRow);
  }

  // A slot as the right side of the product that gives scores, and of one that scores feed.
  __device__ auto as_columns(Position at) { return SharedOperand<true, kStep>(slot(at)); }
  __device__ auto as_terms(Position at) { return SharedOperand<false, kStep>(slot(at)); }

  // Waits for the next slot, and returns its place.
  __device__ __forceinline__ Position take(Position& next) {
    const Position at = next;
    ring.wait_filled(at);
    next.advance();
    return at;
  }

  // Waits for the next tile's own rows.
  __device__ __forceinline__ Work take_work(OwnPosition at) {
    own_ring.wait_filled(at);
    return read_for_warp(work[at.stage]);
  }

  template <bool kPaged, class Consume>
  __device__ __forceinline__ void run(const AttentionLaunch& launch, const AttentionMaps& maps,
                                      Consume consume) {
    if (threadIdx.x == 0) {
      ring.init(kConsumerWarps), own_ring.init(kConsumerWarps), queue.init(3);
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
      cutlass::arch::warpgroup_reg_dealloc<kLoaderRegisters>();
      const int job = warp - kConsumerWarps;
      job < 2    ? stream<kPaged>(launch, maps, job)
      : job == 2 ? load_own(launch, maps)
                 : schedule<kPaged>(launch, maps);
    } else {
      cutlass::arch::warpgroup_reg_alloc<kConsumerRegisters>();
      consume(warp);
    }
  }

 private:
  // Only instances with two sizes are given a call that has two.
  __device__ static int chunks_of(const AttentionProblem& p, int tensor) {
    return ceil_div(p.width(kHead != kValue ? tensor : 0), 64);
  }

  // Where streamed rows lie. With pages, each lane has a box of its own, and `next` is the lane
  // whose box is loaded next.
  struct Boxes {
    RaggedBox rows{0, 0, 0};
    int item, next;
  };

  // The next 32 boxes, which are a whole number of steps: a look-up for each step would
  // make the loads fall behind. A box past the end repeats its step's first, which is finite, and
  // is masked. The rows before `seen` come as zeros, since they may hold anything.
  __device__ __forceinline__ static Boxes look_up(const AttentionProblem& p, const Work& w,
                                                  const Blocks<kOwns>& blocks, int seen,
                                                  int box_rows) {
    const unsigned offset = threadIdx.x % 32 * box_rows;
    const int first = blocks.first_after(offset / kStep), wanted = first + offset % kStep;
    const int start = lesser(wanted < w.end ? wanted : first, w.end - 1);
    const Slot slot = p.slot<Family::kPrefill>(w.s, start);
    RaggedBox rows(slot.row, w.end - start, box_rows);
    if (start < seen) rows.drop_first(seen - start);
    return {rows, slot.item};
  }

  template <bool kPaged>
  __device__ __forceinline__ void schedule(const AttentionLaunch& launch,
                                           const AttentionMaps& maps) {
    const bool leads = threadIdx.x % 32 == 0;
    RingPosition<1> at;
    PartFinder parts;
    const unsigned count = launch.tiling.count();
    auto draw = [&](unsigned last) {
      if (maps.counter == nullptr) return gridDim.x + last;
      return gridDim.x + __shfl_sync(~0u, leads ? atomicAdd(maps.counter, 1) : 0, 0);
    };
    auto find_part = [&](int tile) { return parts.find(launch, tile); };
    for (unsigned index = blockIdx.x;; index = draw(index)) {
      Work w = index < count ? launch.tiling.work(launch.p, index, find_part) : Work{};
      if (index < count && w.rows <= 0) continue;
      if (kPaged && w.streams()) {
        // Boxes lie on a grid, so that none crosses a page. But one can be clipped at only one end.
        const int start = w.begin - w.begin % maps.box_rows;
        if (start + maps.box_rows <= w.end) w.begin = start;
      }
      if (leads) queued = w, queue.filled[0].arrive();
      if (index >= count) return;
      at.advance();
      if (leads) queue.wait_drained(at);
      __syncwarp();
    }
  }

  __device__ __forceinline__ void load_own(const AttentionLaunch& launch,
                                           const AttentionMaps& maps) {
    OwnPosition at;
    for (RingPosition<1> queue_at;; queue_at.advance(), at.advance()) {
      queue.wait_filled(queue_at);
      const Work w = read_for_warp(queued);
      queue.release(queue_at);
      own_ring.wait_drained(at);
      if (cute::elect_one_sync()) {
        work[at.stage] = w;
        auto chunks = [&](int t) {
          return w.streams() && t < kOwnTensors ? chunks_of(launch.p, t) : 0;
        };
        Barrier& filled = own_ring.filled[at.stage];
        filled.arrive_and_expect_tx((chunks(0) + chunks(1)) * kRows * kChunkBytesPerRow);
        const Extent extent = kOwnsKeys ? w.s.k : w.s.q;
        const RaggedBox box(extent.begin + w.row, w.rows, kRows);
        for (int c = 0; c < chunks(0); ++c) {
#pragma unroll
          for (int t = 0; t < kOwnTensors; ++t) {
            if (kHead != kValue && c >= chunks(t)) break;
            load_box(maps.own[t], filled, own_tensor(at, t) + c * kRows * kChunkBytesPerRow, 64 * c,
                     box.skip, box.end, w.head, extent.item);
          }
        }
      }
      __syncwarp();
      if (w.rows == 0) return;
    }
  }

  template <bool kPaged>
  __device__ __forceinline__ void stream(const AttentionLaunch& launch, const AttentionMaps& maps,
                                         int tensor) {
    const AttentionProblem& p = launch.p;
    Position at{uint32_t(tensor), 0};
    for (RingPosition<1> queue_at;; queue_at.advance()) {
      queue.wait_filled(queue_at);
      const Work w = read_for_warp(queued);
      if (w.rows == 0) return;
      // The next work is drawn only near this one's end, so that blocks take it as they come free.
      constexpr int kLookAhead = 4;
      Blocks<kOwns> blocks(w, kStep, p.group());
      if (blocks.left() <= kLookAhead) queue.release(queue_at);
      const int kv_head = w.head / p.group();
      const int seen = w.band.first(w.row);
      Boxes boxes{};
      while (blocks.more()) {
        const int first = blocks->first, head = kOwnsKeys ? blocks->head : kv_head;
        if constexpr (kPaged) {
          if (boxes.next % 32 == 0) boxes = look_up(p, w, blocks, seen, maps.box_rows);
        } else {
          const Extent extent = kOwnsKeys ? w.s.q : w.s.k;
          boxes = {{extent.begin + first, w.end - first, kStep}, extent.item};
        }
        if (kOwnsKeys && tensor == 0) {
          load_statistics(launch, w, first, head, at);
        } else {
          ring.wait_drained(at);
        }
        load_slot<kPaged>(maps.streamed[tensor], at, boxes, kPaged ? maps.box_rows : kStep, head,
                          chunks_of(p, tensor));
        at.advance(), at.advance();
        blocks.next();
        if (blocks.left() == kLookAhead) queue.release(queue_at);
      }
    }
  }

  // Also waits for the slot, while the loads are on their way.
  __device__ __forceinline__ void load_statistics(const AttentionLaunch& launch, const Work& w,
                                                  int first, int head, Position at) {
    constexpr int kEach = ceil_div(kStatistics, 32);
    const int lane = threadIdx.x % 32;
    const Statistics* from = launch.statistics() + launch.p.lse_index(w.s, 0, head);
    Statistics known[kEach];
#pragma unroll
    for (int i = 0; i < kEach; ++i) known[i] = from[lesser(first + 32 * i + lane, w.end - 1)];
    ring.wait_drained(at);
#pragma unroll
    for (int i = 0; i < kEach; ++i) statistics[at.stage][32 * i + lane] = known[i];
    __syncwarp();
  }

  template <bool kPaged>
  __device__ __forceinline__ void load_slot(const CUtensorMap& map, Position at, Boxes& boxes,
                                            int box_rows, int head, int chunks) {
    Barrier& filled = ring.filled[at.stage];
    const bool elected = cute::elect_one_sync();
    if (elected) filled.arrive_and_expect_tx(chunks * kStep * kChunkBytesPerRow);
    if (kOwnsKeys && !elected) filled.arrive();
    auto load_chunks = [&](int count) TK_INLINE_LAMBDA {
      for (int row = 0; row < kStep; row += box_rows, ++boxes.next) {
        auto of_box = [&](int x) { return kPaged ? __shfl_sync(~0u, x, boxes.next) : x; };
        const int skip = of_box(boxes.rows.skip), end = of_box(boxes.rows.end),
                  item = of_box(boxes.item);
        if (elected) {
#pragma unroll
          for (int c = 0; c < kHead / 64; ++c) {
            if (c >= count) break;
            load_box(map, filled, slot(at) + (c * kStep + row) * kChunkBytesPerRow, 64 * c, skip,
                     end, head, item);
          }
        }
      }
    };
    // With small pages, a branch between the chunks of a box would make the loads fall behind.
    const bool all = kPaged && (kHead == 64 || chunks == kHead / 64);
    all ? load_chunks(kHead / 64) : load_chunks(chunks);
    __syncwarp();
  }
};

// Keeps the compiler from writing an operand's registers after the batch that reads them has begun.
template <int kCount>
__device__ __forceinline__ void fence(uint32_t (&operand)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) cute::warpgroup_fence_operand(operand[i]);
}

// Calls `f` with the Widths that serve a call of the instance kHead.
template <int kHead, class F>
void with_widths(const AttentionProblem& p, F f) {
  if constexpr (kHead == 256) {
    if (p.value_size != p.head_size) return f(Widths<kSm90Unequal[0], kSm90Unequal[1]>{});
  }
  f(Widths<kHead>{});
}

template <class Pipeline>
void launch(void (*kernel)(AttentionLaunch, AttentionMaps), const AttentionProblem& p,
            const AttentionGradients& g, int splits, const Context& context) {
  Tiling tiling(p, Pipeline::kOwns, Pipeline::kRows, 1, splits, Pipeline::kStep);
  const int blocks = lesser(tiling.count(), Pipeline::kResident * context.multiprocessors);
  if (!Pipeline::kOwnsKeys) tiling.shorten_first(64);
  tiling.close_with(2 * blocks);
  auto map = [&](const Heads& tensor, int width, bool keys, int box_rows) {
    const bool paged = keys && p.pages;
    const int items = paged ? p.page_count : keys ? p.k_items : p.q_starts ? 1 : p.batch;
    const int rows = paged ? p.page_size : keys ? p.k_rows : p.q_rows;
    return ragged_tensor_map(
        tensor.data, width, {rows, tensor.row / 2}, box_rows,
        {{keys ? p.kv_heads : p.heads, tensor.head / 2}, {items, tensor.item / 2}});
  };
  AttentionMaps maps{};
  maps.box_rows = p.pages ? std::gcd(p.page_size, Pipeline::kStep) : Pipeline::kStep;
  auto describe = [&](CUtensorMap* to, int count, bool keys, int box_rows) {
    to[0] = map(keys ? p.k : p.q, p.head_size, keys, box_rows);
    if (count > 1) to[1] = map(keys ? p.v : g.out, p.value_size, keys, box_rows);
  };
  describe(maps.own, Pipeline::kOwnTensors, Pipeline::kOwnsKeys, Pipeline::kRows);
  describe(maps.streamed, 2, !Pipeline::kOwnsKeys, maps.box_rows);

  if (tiling.count() > blocks) maps.counter = context.zeroed<unsigned>();
  allow_shared_memory(reinterpret_cast<const void*>(kernel), kSharedBytes<Pipeline>, context);
  kernel<<<blocks, Pipeline::kThreads, kSharedBytes<Pipeline>, context.stream>>>(
      {p, Scoring<float>(p.scores), tiling, {}, g}, maps);
  gpu::check_launch();
}

}  // namespace torchkeel::cuda::sm90
