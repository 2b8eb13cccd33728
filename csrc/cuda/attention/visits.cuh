// Tiling::seek for a warp, whose lanes ask about 32 blocks at a time.
#pragma once

#include "cuda/attention/launch.cuh"

namespace torchkeel::cuda {

// Each warp that has one must follow it as a whole. For kInOneSquare, see Tiling::cover_ahead.
template <Owns kOwns, bool kMasked, bool kInOneSquare = false>
class Visits : public Blocks<kOwns> {
 public:
  __device__ __forceinline__ Visits(const AttentionLaunch& launch, const Work& w, int size)
      : Blocks<kOwns>(w, size), launch_(launch), w_(w) {
    seek();
  }

  // Whether the mask may hide some of the current block.
  __device__ __forceinline__ bool is_cut() const { return kMasked && (cut_ & 1); }

  __device__ __forceinline__ void next() {
    Blocks<kOwns>::next();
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
        const Cover cover = launch_.tiling.template cover_ahead<kInOneSquare>(launch_.p, w_, *this,
                                                                              threadIdx.x % 32);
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
  const int lane = threadIdx.x % 32;
  int begin = w.end, end = 0;
  for (Blocks<kOwns> blocks(searched, size); blocks.more(); blocks.skip(32)) {
    if (launch.tiling.cover_ahead<true>(launch.p, w, blocks, lane) == Cover::kNone) continue;
    const int first = blocks.ahead(lane).first;
    begin = lesser(begin, first), end = greater(end, first + size);
  }
  w.begin = __reduce_min_sync(~0u, begin), w.end = lesser(w.end, __reduce_max_sync(~0u, end));
}

}  // namespace torchkeel::cuda
