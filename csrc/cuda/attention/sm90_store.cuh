// Writes a warp's rows of a result through shared memory and the copy engine.
#pragma once

#include "cuda/attention/fragments.cuh"
#include "cuda/hopper.cuh"

namespace torchkeel::cuda::sm90 {

// Rounds `sums` times `factors` to T, and writes up to 16 of `rows`. `stage` is the warp's own.
template <class T, int kCount>
__device__ __forceinline__ void store_rows(const CUtensorMap& map, char* stage,
                                           const float (&sums)[kCount], const float (&factors)[2],
                                           Extent rows, int head, int width) {
  constexpr int kChunkBytes = 16 * kChunkBytesPerRow;
  if (rows.length <= 0) return;
  await_stage();
#pragma unroll
  for (int e = 0; e < kCount; e += 8) {
    uint32_t pairs[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      pairs[i] =
          pack_pair<T>(sums[e + 2 * i] * factors[i % 2], sums[e + 2 * i + 1] * factors[i % 2]);
    }
    stage_square(shared_address(stage) + e / 32 * kChunkBytes, e / 8 % 4, pairs);
  }
  cute::tma_store_fence();
  __syncwarp();
  const RaggedBox box(rows.begin, rows.length, 16);
  if (cute::elect_one_sync()) {
#pragma unroll
    for (int col = 0; col < 2 * kCount; col += 64) {
      if (col < width)
        store_box(map, stage + col / 64 * kChunkBytes, col, box.skip, box.end, head, rows.item);
    }
    cute::tma_store_arrive();
  }
  __syncwarp();
}

}  // namespace torchkeel::cuda::sm90
