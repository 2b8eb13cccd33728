// Brings the blocks of a side's two tensors into shared memory, each a step before it is needed.
//
// sm_75 has no asynchronous copy, and too little shared memory for a second stage. There a block
// waits in registers, while its tile is still in use.
#pragma once

#include "cuda/attention/sm80_tile.cuh"

namespace torchkeel::cuda::sm80 {

// One tensor's block on its way.
template <class T, int kStep, int kHead, int kThreads>
class Carrier {
  static constexpr int kAtOnce = kThreads / 8;

 public:
  using Tile = SharedTile<T, kStep, kHead>;

  // sm_75 has no use for `to`.
  __device__ __forceinline__ void fetch(Tile to, const AttentionLaunch& launch, const Work& w,
                                        bool keys, int t, const Block& block) {
    const Extent& extent = keys ? w.s.k : w.s.q;
    const Heads& tensor = side_of(launch, keys, t);
    const int width = launch.p.width(t);
    if constexpr (kIsTuring<T>) {
      const int first = block.first + threadIdx.x / 8;
      const char* const from = row_at(tensor, extent, first, block.head);
      for_each_held([&](int i, int row, int piece) TK_INLINE_LAMBDA {
        held_[i] = Tile::read_piece(from + row * tensor.row, piece, first + row < w.end, width);
      });
    } else {
      to.template load_rows<kThreads>(tensor, extent, {block.first, w.end}, block.head, width);
    }
  }

  // For sm_75 alone.
  __device__ __forceinline__ void deliver(Tile to) const {
    for_each_held([&](int i, int row, int piece) TK_INLINE_LAMBDA {
      store_piece(to.at(row + threadIdx.x / 8, piece), held_[i]);
    });
  }

 private:
  static constexpr int kHeld = kIsTuring<T> ? kStep / kAtOnce * Tile::kChunks : 1;

  // Rows count from the thread's first.
  template <class F>
  __device__ __forceinline__ static void for_each_held(F f) {
#pragma unroll
    for (int i = 0; i < kHeld; ++i)
      f(i, i / Tile::kChunks * kAtOnce, i % Tile::kChunks * 8 + int(threadIdx.x % 8));
  }

  uint4 held_[kHeld];
};

// Both tensors at once, in two stages that take turns.
template <class T, int kStep, int kHead, int kThreads>
class Stream {
 public:
  using Tile = SharedTile<T, kStep, kHead>;
  static constexpr int kStages = kIsTuring<T> ? 1 : 2, kBytes = 2 * kStages * Tile::kBytes;

  __device__ explicit Stream(uint32_t address) : first_{address} {}

  // The first tensor's tile, which the second's follows, in steps of that parity.
  __device__ __forceinline__ Tile tiles(int parity) const {
    return first_ + 2 * (parity % kStages);
  }

  // Also commits the thread's earlier copies.
  __device__ __forceinline__ void fetch(const AttentionLaunch& launch, const Work& w, bool keys,
                                        const Block& block, int parity) {
#pragma unroll
    for (int t = 0; t < 2; ++t) carriers_[t].fetch(tiles(parity) + t, launch, w, keys, t, block);
    if constexpr (!kIsTuring<T>) commit_copies();
  }

  // Waits for the last fetch, and for every warp to finish with the block before it.
  __device__ __forceinline__ void await() const {
    if constexpr (kIsTuring<T>) {
      __syncthreads();
      carriers_[0].deliver(first_), carriers_[1].deliver(first_ + 1);
    } else {
      wait_copies<0>();
    }
    __syncthreads();
  }

 private:
  const Tile first_;
  Carrier<T, kStep, kHead, kThreads> carriers_[2];
};

}  // namespace torchkeel::cuda::sm80
