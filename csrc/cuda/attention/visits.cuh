// The blocks that a tile on tensor cores visits: all of its range, less those that a block mask
// hides.
#pragma once

#include "cuda/attention/launch.cuh"

namespace torchkeel::cuda {

template <Owns kOwns>
using OrderOf = std::conditional_t<kOwns == Owns::kKeys, LatestFirst, Blocks<>>;

// What the mask leaves of the block that lies as far ahead as this lane's number says. With
// kInOneSquare, the tile has one head, and meets each block within a square of the mask.
template <Owns kOwns, bool kInOneSquare>
__device__ __forceinline__ Cover cover_ahead(const AttentionLaunch& launch, const Work& w,
                                             const OrderOf<kOwns>& blocks) {
  const int lane = threadIdx.x % 32;
  if (lane >= blocks.left()) return Cover::kNone;
  const Block block = blocks.ahead(lane);
  if constexpr (kInOneSquare) {
    constexpr bool kKeys = kOwns == Owns::kKeys;
    return launch.p.mask.cover_around(w.s.index, block.head, kKeys ? block.first : w.row,
                                      kKeys ? w.row : block.first);
  }
  return launch.tiling.cover(launch.p, w, 0, w.rows - 1,
                             block.part(0, lesser(block.size, w.end - block.first)));
}

// Each warp that has one must follow it as a whole. It looks at the mask for 32 blocks at a time.
template <Owns kOwns, bool kMasked, bool kInOneSquare = false>
class Visits : public OrderOf<kOwns> {
  using Order = OrderOf<kOwns>;

 public:
  __device__ __forceinline__ Visits(const AttentionLaunch& launch, const Work& w, int size)
      : Order(w, size), launch_(launch), w_(w) {
    seek();
  }

  // Whether the mask may hide some of the current block.
  __device__ __forceinline__ bool is_cut() const { return kMasked && (cut_ & 1); }

  __device__ __forceinline__ void next() {
    Order::next();
    pass(1), seek();
  }

 private:
  __device__ __forceinline__ void pass(int count) {
    seen_ = __funnelshift_rc(seen_, 0, count), cut_ = __funnelshift_rc(cut_, 0, count),
    known_ -= count;
  }

  __device__ __forceinline__ void seek() {
    while (kMasked && launch_.p.mask && this->more() && (seen_ & 1) == 0) {
      if (known_ == 0) {
        const Cover cover = cover_ahead<kOwns, kInOneSquare>(launch_, w_, *this);
        seen_ = __ballot_sync(~0u, cover != Cover::kNone);
        cut_ = __ballot_sync(~0u, cover == Cover::kSome), known_ = 32;
      }
      const int hidden = seen_ == 0 ? known_ : __ffs(seen_) - 1;
      this->skip(hidden), pass(hidden);
    }
  }

  const AttentionLaunch& launch_;
  const Work& w_;
  uint32_t seen_ = 0, cut_ = 0;  // a bit for each block from the current one on
  int known_ = 0;
};

// Narrows the streamed rows to those from the first block that the mask leaves to the last, which
// spares each Visits that search. Called by a whole warp, for tiles that are kInOneSquare.
template <Owns kOwns>
__device__ __forceinline__ void trim(const AttentionLaunch& launch, Work& w, int size) {
  Work searched = w;
  if (launch.p.mask.entries.head == 0) searched.heads.end = w.heads.begin + 1;
  int begin = w.end, end = 0;
  for (OrderOf<kOwns> blocks(searched, size); blocks.more(); blocks.skip(32)) {
    if (cover_ahead<kOwns, true>(launch, w, blocks) == Cover::kNone) continue;
    const int first = blocks.ahead(threadIdx.x % 32).first;
    begin = lesser(begin, first), end = greater(end, first + size);
  }
  w.begin = __reduce_min_sync(~0u, begin), w.end = lesser(w.end, __reduce_max_sync(~0u, end));
}

}  // namespace torchkeel::cuda
