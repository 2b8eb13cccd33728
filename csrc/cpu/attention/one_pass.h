// Backward attention on the CPU in five products. A task has one KV head of one sequence, and takes
// its tiles of keys in turn. So it alone adds to the gradient of those queries, in a fixed order.
#pragma once

#include "cpu/attention/backward_task.h"

namespace torchkeel::cpu {

// The gradient of the queries that share a KV head, as sums over that head's tiles of keys.
//
// A panel has too few keys to pay for reading and writing the sums. So the gradients of the scores
// wait, side by side, while the next panel meets the same queries.
template <class Isa, class Real>
class QuerySums {
  using Ops = MatrixOps<Isa, Real>;
  using Io = Rows<Isa, Real>;
  static constexpr int kWidth = VectorEngine<Isa, Real>::kWidth;
  static constexpr int kStep = VectorEngine<Isa, Real>::kStep;

 public:
  QuerySums(Arena& arena, const AttentionProblem& p, int tile_keys, int most_queries)
      : p_(p),
        tile_keys_(tile_keys),
        width_(round_up(p.head_size, Ops::kLanes)),
        grads_stride_(Io::stride(tile_keys)),
        keys_(arena.take<Real>(tile_keys * round_up(p.head_size, kWidth))),
        grads_(arena.take<Real>(kStep * grads_stride_)),
        sums_(arena.take<Real>(int64_t{most_queries} * p.group() * width_)) {}

  void start(int queries) {
    queries_ = queries;
    std::memset(sums_, 0, int64_t{queries} * p_.group() * width_ * sizeof(Real));
  }

  // Each kWidth elements of the head become a panel of their own.
  void load_keys(const Work& w) {
    for (int r = 0; r < w.rows; ++r) {
      const char* const row = row_at(p_.k, w.s.k, w.row + r, w.head);
      for (int d = 0; d < p_.head_size; d += kWidth) {
        Io::load(keys_ + d * tile_keys_ + r * kWidth, p_.dtype, row + d * size_of(p_.dtype),
                 lesser(kWidth, p_.head_size - d));
      }
    }
  }

  void add(Range keys, const Block& queries, const Real* grads) {
    if (keys.begin != waiting_.end || queries.first != met_.first || queries.size != met_.size ||
        queries.head != met_.head) {
      finish();
      waiting_.begin = keys.begin, met_ = queries;
    }
    waiting_.end = keys.end;
    Ops::template copy<true>(grads_ + keys.begin, grads_stride_, grads, kWidth, queries.size,
                             kWidth);
  }

  // Adds what is waiting.
  void finish() {
    typename Ops::Ahead nothing;
    for (int i = 0; i < met_.size; i += Ops::kTileRows) {
      for (int d = 0; d < p_.head_size; d += kWidth) {
        Ops::multiply({grads_ + i * grads_stride_ + waiting_.begin, grads_stride_, 1,
                       keys_ + d * tile_keys_ + waiting_.begin * kWidth, kWidth,
                       row(met_.first + i, met_.head) + d, width_, waiting_.size(), true},
                      lesser(Ops::kTileRows, met_.size - i), lesser(kWidth, p_.head_size - d),
                      nothing);
      }
    }
    met_ = {};
  }

  void store(char* to, int position, int head, Real scale) const {
    Real* const sums = row(position, head);
    for (int d = 0; d < width_; d += Ops::kLanes) {
      Ops::S::store(sums + d, Ops::S::load(sums + d) * scale);
    }
    Io::store(to, p_.dtype, sums, p_.head_size);
  }

 private:
  TK_INLINE Real* row(int position, int head) const {
    return sums_ + (int64_t{head % p_.group()} * queries_ + position) * width_;
  }

  const AttentionProblem& p_;
  const int tile_keys_, width_, grads_stride_;
  Real *const keys_, *const grads_, *const sums_;
  int queries_ = 0;
  Range waiting_{};  // keys of the tile
  Block met_{};      // the queries of those
};

// A tiling of one KV head, whose tiles are numbered as they lie.
TK_INLINE Tiling tiles_of_one_head(AttentionProblem p, int keys) {
  p.heads = p.group(), p.kv_heads = 1;
  return Tiling(p, Owns::kKeys, keys, 1);
}

template <class Isa, class Real>
void gradients_in_one_pass(const AttentionProblem& p, const AttentionGradients& g,
                           const Context& context, int tile_keys, int most_queries) {
  using Task = BackwardTask<Isa, Real, Owns::kKeys>;
  const Scoring<Real> scoring(p.scores);
  const Tiling tiling = tiles_of_one_head(p, tile_keys);
  Arena sizes(nullptr);
  QuerySums<Isa, Real>(sizes, p, tile_keys, most_queries);
  Task(sizes, p, tiling, scoring, g);

  const int64_t tasks = int64_t{p.parts()} * p.kv_heads;
  auto run = [&](int64_t turn, char* scratch) {
    const int64_t index = task_of_turn(p, turn, tasks);
    const int part = index / p.kv_heads, kv_head = index % p.kv_heads;
    const Range heads{kv_head * p.group(), (kv_head + 1) * p.group()};
    const Sequence s = p.sequence(part);
    auto for_each_query = [&](auto f) TK_INLINE_LAMBDA {
      for (int position = 0; position < s.q.length; ++position) {
        for (int head = heads.begin; head < heads.end; ++head) f(position, head);
      }
    };
    for_each_query([&](int at, int head) { prepare_query<Isa>(p, g, scoring, s, at, head); });
    Arena arena(scratch);
    QuerySums<Isa, Real> sums(arena, p, tile_keys, most_queries);
    sums.start(s.q.length);
    for (int tile = 0; tile * tile_keys < s.k.length; ++tile) {
      Work w = tiling.work(p, part, tile, 0, 1);
      w.head = kv_head, w.heads = heads;
      sums.load_keys(w);
      Arena rest = arena;
      Task(rest, p, tiling, scoring, g).run(w, [&](auto... share) { sums.add(share...); });
      sums.finish();
    }
    for_each_query(
        [&](int at, int head) { sums.store(row_at(g.q, s.q, at, head), at, head, scoring.scale); });
  };
  for_each_task(context, useful_threads(p), tasks, sizes.used(), run);
}

}  // namespace torchkeel::cpu
