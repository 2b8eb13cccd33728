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

template <Owns kOwns = Owns::kQueries>
class Blocks {
 public:
  TK_INLINE Blocks(const Work& w, int size)
      : block_{w.begin, size, kKeys ? w.heads.begin : w.head},
        begin_(w.begin),
        end_(w.end),
        stride_(size),
        left_(ceil_div(greater(w.end - w.begin, 0), size) * (kKeys ? w.heads.size() : 1)) {}

  // The share of one of several workers, which take the blocks in turn.
  TK_INLINE Blocks dealt_to(int worker, int workers) const {
    static_assert(!kKeys);
    Blocks share = *this;
    share.block_.first = first_after(worker), share.stride_ *= workers;
    share.left_ = ceil_div(left_ - worker, workers);
    return share;
  }

  TK_INLINE const Block& operator*() const { return block_; }
  TK_INLINE const Block* operator->() const { return &block_; }

  // Whether there is a current block, and how many there are from it on.
  TK_INLINE bool more() const { return kKeys ? left_ > 0 : block_.first < end_; }
  TK_INLINE int left() const { return left_; }

  // The rows of the current block that exist.
  TK_INLINE int count() const { return lesser(block_.size, end_ - block_.first); }

  // Where the block starts that is `steps` further on. Past the last, that is the end or later.
  TK_INLINE int first_after(int steps) const { return block_.first + steps * stride_; }

  TK_INLINE Block ahead(int steps) const {
    static_assert(!kKeys);
    return {first_after(steps), block_.size, block_.head};
  }

  TK_INLINE void skip(int steps) { block_ = ahead(steps), left_ -= steps; }

  TK_INLINE void next() {
    block_.first += stride_, --left_;
    if (kKeys && block_.first >= end_) block_.first = begin_, ++block_.head;
  }

 private:
  static constexpr bool kKeys = kOwns == Owns::kKeys;

  Block block_;
  int begin_, end_, stride_, left_;
};

// The blocks of a tile that owns keys, from the last queries to the first, with all heads at each.
// Tiles that start together then need the same rows at the same time, under a causal mask too.
class LatestFirst {
 public:
  TK_INLINE LatestFirst(const Work& w, int size)
      : block_{0, size, 0},
        begin_(w.begin),
        heads_(w.heads),
        left_(ceil_div(greater(w.end - w.begin, 0), size) * w.heads.size()) {
    skip(0);
  }

  TK_INLINE const Block& operator*() const { return block_; }
  TK_INLINE const Block* operator->() const { return &block_; }
  TK_INLINE bool more() const { return left_ > 0; }
  TK_INLINE int left() const { return left_; }

  TK_INLINE Block ahead(int steps) const {
    const int number = left_ - 1 - steps, row = number / heads_.size();
    return {begin_ + row * block_.size, block_.size, heads_.begin + number - row * heads_.size()};
  }

  TK_INLINE void skip(int steps) { block_ = ahead(steps), left_ -= steps; }

  TK_INLINE void next() {
    --left_;
    if (block_.head-- == heads_.begin) block_.head = heads_.end - 1, block_.first -= block_.size;
  }

 private:
  Block block_;
  int begin_;
  Range heads_;
  int left_;
};

}  // namespace torchkeel
