// Cuts a bias's gradient into tiles. A tile takes a turn for each sequence and head, and if need be
// for each block of queries and keys, that the bias is broadcast over. That costs two more matrix
// products than a share in the other passes would, but needs no atomics and no larger tensor.
#pragma once

#include "common/attention/tiling.h"

namespace torchkeel {

class BiasTiling {
 public:
  struct Tile {
    int item, head;
    Range queries, keys;
  };

  // A turn owns up to `rows` keys, and streams one block of up to `step` queries.
  TK_HOST_INLINE BiasTiling(const BiasGradient& g, int rows, int step)
      : g_(g),
        rows_(rows),
        step_(step),
        down_(ceil_div(g.queries, step)),
        across_(ceil_div(g.keys, rows)) {}

  TK_INLINE int64_t count() const { return int64_t{g_.items} * g_.heads * down_ * across_; }

  TK_INLINE Tile tile(int64_t index) const {
    const int key = index % across_ * rows_, query = index / across_ % down_ * step_;
    index = index / across_ / down_;
    return {int(index / g_.heads),
            int(index % g_.heads),
            {query, lesser(query + step_, g_.queries)},
            {key, lesser(key + rows_, g_.keys)}};
  }

  // Calls `f(work, block)`. The turns of a tile lie over one another, row on row.
  template <class F>
  TK_DEVICE void for_each_turn(const AttentionProblem& p, const Tile& tile, F f) const {
    const Range items = g_.items == 1 ? Range{0, p.batch} : Range{tile.item, tile.item + 1};
    const Range heads = g_.heads == 1 ? Range{0, p.heads} : Range{tile.head, tile.head + 1};
    const Range queries = g_.queries == 1 ? Range{0, kMostRows} : tile.queries;
    const Range keys = g_.keys == 1 ? Range{0, kMostRows} : tile.keys;
    for (int item = items.begin; item < items.end; ++item) {
      Work w{p.sequence(p.part_of(item))};
      w.band = p.queries_seen(w.s);
      const int last = lesser(keys.end, w.s.k.length);
      for (int head = heads.begin; head < heads.end; ++head) {
        w.head = head / p.group();
        for (w.row = keys.begin; w.row < last; w.row += rows_) {
          w.rows = lesser(rows_, last - w.row);
          w.begin = greater(w.band.first(w.row), queries.begin);
          w.end = lesser(w.band.end(w.row + w.rows - 1), queries.end);
          for (int first = w.begin / step_ * step_; w.streams() && first < w.end; first += step_) {
            const Block block{first, lesser(step_, w.end - first), head};
            const Cover cover = p.mask.cover(item, {head, head + 1}, {first, first + block.size},
                                             {w.row, w.row + w.rows});
            if (cover != Cover::kNone) f(w, block);
          }
        }
      }
    }
  }

 private:
  BiasGradient g_;
  int rows_, step_, down_, across_;
};

}  // namespace torchkeel
