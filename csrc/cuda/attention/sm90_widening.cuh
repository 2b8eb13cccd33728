// One more warpgroup of a forward kernel on sm_90a, which widens keys and values of 8 bits in their
// slots. Values become fp16, which takes a quarter of the instructions that bf16 does.
#pragma once

#include "cuda/attention/sm90_pipeline.cuh"
#include "cuda/bytes.cuh"

namespace torchkeel::cuda::sm90 {

// A warp takes whole rows, and reads them before it writes over them. Adjacent lanes have adjacent
// rows, which the swizzle puts in different banks.
template <class Wide, class Stored, class P>
__device__ __forceinline__ void widen_slot(uint32_t slot) {
  constexpr int kChunkBytes = P::kStep * kChunkBytesPerRow, kHalves = P::kHead == 64 ? 1 : 2;
  constexpr int kAtOnce = 2, kStride = 32 * kChunkBytesPerRow;
  const int row = threadIdx.x % 128 / 32 * 8 + threadIdx.x % 8, piece = threadIdx.x % 32 / 8;
  const uint32_t from = slot + P::kArrivalOffset + swizzled(row, piece),
                 to = slot + swizzled(row, 2 * piece);
#pragma unroll
  for (int c = 0; c < P::kByteChunks; ++c) {
#pragma unroll
    for (int first = 0; first < P::kStep / 32; first += kAtOnce) {
      uint4 given[kAtOnce * kHalves];
#pragma unroll
      for (int i = 0; i < kAtOnce * kHalves; ++i)
        given[i] = load_piece((from ^ i % kHalves * 64) + c * kChunkBytes +
                              (first + i / kHalves) * kStride);
      __syncwarp();
#pragma unroll
      for (int i = 0; i < kAtOnce * kHalves; ++i) {
        const int offset = (2 * c + i % kHalves) * kChunkBytes + (first + i / kHalves) * kStride;
        store_piece(to + offset, widened<Wide, Stored>(given[i].x, given[i].y));
        store_piece((to ^ 16) + offset, widened<Wide, Stored>(given[i].z, given[i].w));
      }
    }
  }
  cute::tma_store_fence();
}

template <class T, class Stored, class P>
__device__ __forceinline__ void widen_slots(P& shared) {
  typename P::Position at;
  for (RingPosition<1> queue_at;; queue_at.advance()) {
    shared.queue.wait_filled(queue_at);
    const Work w = shared.read(shared.queued);
    shared.queue.release(queue_at);
    if (w.rows == 0) return;
#pragma unroll 1
    for (int left = 2 * Blocks<>(w, P::kStep).left(); left > 0; --left, at.advance()) {
      shared.arrived[at.stage].wait(at.phase);
      const uint32_t slot = shared_address(shared.slot(at));
      const bool has_keys = left % 2 == 0;
      if (!has_keys || std::is_same_v<T, fp16>) {
        widen_slot<fp16, Stored, P>(slot);
      } else if constexpr (P::kOperands == Operands::kWidened) {
        widen_slot<T, Stored, P>(slot);
      }
      shared.ring.filled[at.stage].arrive();
    }
  }
}

template <class T, class P>
__device__ __forceinline__ void widen_slots(P& shared, ByteType type) {
  if constexpr (P::kOperands == Operands::kFp8) {
    widen_slots<T, e4m3>(shared);
  } else {
    with_stored(type,
                [&](auto stored) TK_INLINE_LAMBDA { widen_slots<T, decltype(stored)>(shared); });
  }
}

}  // namespace torchkeel::cuda::sm90
