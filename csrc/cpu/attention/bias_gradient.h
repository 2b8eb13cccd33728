// The gradient of a bias on the CPU. A task sums the gradients of the scores over the turns of one
// tile. Keys lie along the lanes, as they do in the result.
#pragma once

#include "common/attention/bias_tiling.h"
#include "cpu/attention/task.h"

namespace torchkeel::cpu {

template <class Isa, class Real>
class BiasTask : TiledTask<Isa, Real, Owns::kKeys> {
  using Base = TiledTask<Isa, Real, Owns::kKeys>;
  using Base::engine_, Base::p_, Base::scoring_, Base::kLanes, Base::kWidth, Base::kStep;
  using typename Base::Lanes, typename Base::Math, typename Base::Part, typename Base::S,
      typename Base::Vec, typename Base::Ints;

 public:
  static constexpr int kKeys = 128, kQueries = kStep;

  BiasTask(Arena& arena, const AttentionProblem& p, const Tiling& tiling,
           const Scoring<Real>& scoring, const AttentionGradients& g)
      : Base(arena, p, tiling, scoring),
        g_(g),
        own_{this->take_panels(arena, p.head_size), this->take_panels(arena, p.value_size)},
        streamed_{engine_.take_block(arena, p.head_size, kMultiply),
                  engine_.take_block(arena, p.value_size, kMultiply)},
        products_{arena.take<Real>(kStep * kWidth), arena.take<Real>(kStep * kWidth)},
        sums_(arena.take<Real>(kStep * kKeys)) {}

  void run(const BiasTiling& tiling, const BiasTiling::Tile& tile) {
    [[maybe_unused]] const typename Base::Products::Scope scope;
    std::memset(sums_, 0, kStep * kKeys * sizeof(Real));
    tiling.for_each_turn(p_, tile, [&](const Work& w, const Block& block) { take(w, block); });
    write(tile);
  }

 private:
  void take(const Work& w, const Block& block) {
    const Heads queries[] = {p_.q, g_.out}, keys[] = {p_.k, p_.v};
    this->describe_rows(w, [](auto&&...) {});
    for (int t = 0; t < 2; ++t) {
      for (int panel = 0; panel * kWidth < w.rows; ++panel) {
        this->load_own(w, own_[t], panel, keys[t], w.s.k);
      }
      const char* rows[kStep];
      for (int i = 0; i < block.size; ++i) {
        rows[i] = row_at(queries[t], w.s.q, block.first + i, block.head);
      }
      engine_.load_block(streamed_[t], rows, block.size);
    }
    Scorer<Math> scorer{};
    for (int i = 0; i < kLanes; ++i) scorer.set(scoring_, w.s, block.head, i);
    this->for_each_part(w, block, [&](const Part& part) {
      for (int t = 0; t < 2; ++t) {
        engine_.multiply(products_[t], streamed_[t], part.offset, part.count,
                         own_[t].at[part.panel], part.lanes);
      }
      this->load_bias(w, part);
      for (int lane = 0; lane < part.lanes; lane += kLanes) add(w, part, scorer, lane);
    });
  }

  void add(const Work& w, const Part part, const Scorer<Math> scorer, int lane) const {
    const Scoring<Real> scoring = scoring_;
    const Lanes lanes = this->lanes_[(part.panel * kWidth + lane) / kLanes];
    const int64_t index = p_.lse_index(w.s, part.first, part.head);
    const auto* const known = static_cast<const RowStatistics<Real>*>(g_.statistics) + index;
    const Real* const peaks = static_cast<const Real*>(g_.peaks) + index;
    Real* sums = sums_ + part.offset * kKeys + part.panel * kWidth + lane;
    for (int i = 0, at = lane; i < part.count; ++i, at += kWidth, sums += kKeys) {
      const typename Scorer<Math>::Pair pair{Ints{} + (part.first + i), lanes.position};
      Vec unused = {}, grad = S::load(products_[1] + at);
      if (scoring.has(feature::kDropout)) grad *= scorer.kept(scoring, pair);
      const Vec score = scorer.score(scoring, S::load(products_[0] + at), pair, unused) +
                        S::load(this->bias_ + at);
      grad =
          Math::exp2((score - peaks[i]) * scoring.factor - known[i].lse) * (grad - known[i].delta);
      S::store(sums, S::load(sums) + (this->sees(part, lanes, lane, i) ? grad : Vec{}));
    }
  }

  void write(const BiasTiling::Tile& tile) const {
    const BiasGradient& to = g_.bias;
    for (int i = kKeys; to.queries == 1 && i < kStep * kKeys; i += kLanes) {
      S::store(sums_ + i % kKeys, S::load(sums_ + i % kKeys) + S::load(sums_ + i));
    }
    Real* row = sums_;
    for (int query = tile.queries.begin; query < tile.queries.end; ++query, row += kKeys) {
      for (int i = 1; to.keys == 1 && i < kKeys; ++i) row[0] += row[i];
      const int64_t index = to.index(tile.item, tile.head, query, tile.keys.begin);
      Rows<Isa, Real>::store(to.data + index * size_of(to.dtype), to.dtype, row,
                             tile.keys.end - tile.keys.begin);
    }
  }

  const AttentionGradients& g_;
  typename Base::Panels own_[2];
  typename Base::Products::Block streamed_[2];
  Real* const products_[2];  // the scores, and the gradients of the weights
  Real* const sums_;
};

template <class Isa, class Real>
void attention_bias_gradient(const AttentionProblem& p, const AttentionGradients& g,
                             const Context& context) {
  using Task = BiasTask<Isa, Real>;
  const Tiling rows(p, Owns::kKeys, Task::kKeys, 1);
  const BiasTiling tiling(g.bias, Task::kKeys, Task::kQueries);
  const Scoring<Real> scoring(p.scores);
  Arena sizes(nullptr);
  Task(sizes, p, rows, scoring, g);
  for_each_task(context, useful_threads(p), tiling.count(), sizes.used(),
                [&](int64_t index, char* scratch) {
                  Arena arena(scratch);
                  Task(arena, p, rows, scoring, g).run(tiling, tiling.tile(index));
                });
}

}  // namespace torchkeel::cpu
