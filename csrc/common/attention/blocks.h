// Which blocks of the other side's rows a tile visits, and which of those need a mask. Every loop
// of a kernel over such blocks is a Blocks, so that its loaders and consumers can't disagree.
#pragma once

#include "common/attention/sequence.h"

namespace torchkeel {

enum class Owns { kQueries, kKeys };

// One tile, which owns some rows of one side and streams those of the other.
struct Work {
  Sequence s;
  Band band;
  int head, split;  // the latter of the streamed rows
  int row, rows;    // owned; `rows` is 0 or less for a number that has no tile
  int begin, end;   // streamed
  int partial;      // where a split's results start among the Partials; -1 if they are final
  Range heads;      // streamed, where the tile owns keys
  int splits;

  TK_INLINE bool streams() const { return begin < end; }

  // The streamed rows that an owned position sees, or that those from `top` to `bottom` do.
  TK_INLINE Range seen_by(int position) const { return seen_by_any(position, position); }
  TK_INLINE Range seen_by_all(int top, int bottom) const { return seen_by_any(bottom, top); }
  TK_INLINE Range seen_by_any(int top, int bottom) const {
    return {band.first(top), lesser(band.end(bottom), end)};
  }
};

// `size` streamed rows from `first` on. The last block of a tile may reach past its end.
struct Block {
  int first, size;
  int head;  // each query head of a group in turn, where the tile owns keys

  // For owned rows that all see `open`.
  TK_INLINE bool needs_mask(Range open) const {
    return first < open.begin || first + size > open.end;
  }

  // Its share of `rows`, counted from `first`.
  TK_INLINE Range share_of(Range rows) const {
    const int begin = clamped(rows.begin - first, 0, size);
    return {begin, clamped(rows.end - first, begin, size)};
  }

  TK_INLINE Block part(int skip, int count) const { return {first + skip, count, head}; }
};

// A tile of queries takes its keys from the first to the last. A tile of keys takes its queries
// from the last to the first, with all heads at each. Tiles that start together then need the same
// rows at the same time, under a causal mask too.
template <Owns kOwns = Owns::kQueries>
class Blocks {
 public:
  TK_INLINE Blocks(const Work& w, int size)
      : block_{w.begin, size, w.head},
        rows_{w.begin, w.end},
        heads_(w.heads),
        stride_(size),
        left_(ceil_div(greater(w.end - w.begin, 0), size) * (kKeys ? w.heads.size() : 1)) {
    if (kKeys) skip(0);
  }

  // The share of one of several workers, which take the blocks in turn.
  TK_INLINE Blocks dealt_to(int worker, int workers) const {
    static_assert(!kKeys);
    Blocks share = *this;
    share.block_ = ahead(worker), share.stride_ *= workers;
    share.left_ = ceil_div(left_ - worker, workers);
    return share;
  }

  TK_INLINE const Block& operator*() const { return block_; }
  TK_INLINE const Block* operator->() const { return &block_; }

  // Whether there is a current block, and how many there are from it on.
  TK_INLINE bool more() const { return kKeys ? left_ > 0 : block_.first < rows_.end; }
  TK_INLINE int left() const { return left_; }

  // The rows of the current block that exist.
  TK_INLINE int count() const { return lesser(block_.size, rows_.end - block_.first); }

  // The block that is `steps` further on. Past the last, one of keys starts at the end or later.
  TK_INLINE Block ahead(int steps) const {
    if (!kKeys) return {block_.first + steps * stride_, block_.size, block_.head};
    const int number = left_ - 1 - steps, row = number / heads_.size();
    return {rows_.begin + row * stride_, block_.size, heads_.begin + number - row * heads_.size()};
  }

  TK_INLINE void skip(int steps) { block_ = ahead(steps), left_ -= steps; }

  TK_INLINE void next() {
    if (!kKeys) return skip(1);
    --left_;
    if (block_.head-- == heads_.begin) block_.head = heads_.end - 1, block_.first -= stride_;
  }

 private:
  static constexpr bool kKeys = kOwns == Owns::kKeys;

  Block block_;
  Range rows_, heads_;
  int stride_, left_;
};

}  // namespace torchkeel
