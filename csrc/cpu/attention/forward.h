// Forward attention on the CPU, with an online softmax. A task owns up to 512 queries, in which the
// heads that share a KV head lie side by side.
#pragma once

#include <cmath>

#include "cpu/attention/task.h"

namespace torchkeel::cpu {

template <class Isa, class Real, Family kFamily>
class ForwardTask : TiledTask<Isa, Real> {
  using Base = TiledTask<Isa, Real>;
  using Base::engine_, Base::p_, Base::scoring_, Base::kLanes, Base::kWidth, Base::kStep;
  using typename Base::Lanes, typename Base::Math, typename Base::Part, typename Base::S,
      typename Base::Vec, typename Base::Ints;

 public:
  ForwardTask(Arena& arena, const AttentionProblem& p, const Tiling& tiling,
              const Scoring<Real>& scoring)
      : Base(arena, p, tiling, scoring),
        queries_(this->take_panels(arena)),
        sums_(this->take_sums(arena)),
        keys_(engine_.take_block(arena, kMultiply)),
        values_(engine_.take_block(arena, kAccumulate)),
        scores_(arena.take<Real>(kStep * kWidth)) {}

  void run(const Work& w) {
    [[maybe_unused]] const typename Base::Products::Scope scope;
    this->describe_rows(w, [&](Lanes& lanes, int i, int, int head) {
      lanes.slope[i] = slope_of<Real>(p_, w.s, head), lanes.salt[i] = salt_of(p_, w.s, head);
      lanes.a[i] = -kInfinity<Real>;
    });
    this->load_own(w, queries_, p_.q, w.s.q);
    this->clear(w, sums_);

    for (int first = w.begin; first < w.end; first += kStep) {
      const int count = lesser(kStep, w.end - first);
      const char *keys[kStep], *values[kStep];
      for (int i = 0; i < count; ++i) {
        const Slot slot = p_.template slot<kFamily>(w.s, first + i);
        keys[i] = p_.k.at(slot.item, slot.row, w.head),
        values[i] = p_.v.at(slot.item, slot.row, w.head);
      }
      engine_.load_block(keys_, keys, count);
      engine_.load_block(values_, values, count);
      this->for_each_part(w, first, count, [&](const Part& part) {
        Real* sums = sums_ + part.panel * this->sums_size_;
        engine_.multiply(scores_, keys_, part.offset, part.count, queries_.at[part.panel],
                         part.lanes);
        for (int lane = 0; lane < part.lanes; lane += kLanes) {
          weigh(w, part, this->lanes_[(part.panel * kWidth + lane) / kLanes], scores_ + lane,
                sums + lane);
        }
        engine_.accumulate(sums, values_, part.offset, part.count, scores_, part.lanes);
      });
    }

    this->store(w, p_.out, w.s.q, sums_,
                [](const Lanes& lanes) { return lanes.b == 0 ? Vec{} : 1 / lanes.b; });
    this->for_each_row(w, [&](const Lanes& lanes, int i, int position, int head) {
      static_cast<Real*>(p_.lse)[p_.lse_index(w.s, position, head)] =
          lanes.a[i] * Real(kLn2) + std::log(lanes.b[i]);
    });
  }

 private:
  // Turns one vector's column of products into weights, and brings its sums up to date with them.
  void weigh(const Work& w, const Part& part, Lanes& lanes, Real* x, Real* sums) const {
    const int count = part.count;
    const Vec unseen = S::all(-kInfinity<Real>);
    auto update = [&](auto f) TK_INLINE_LAMBDA {
      for (int i = 0; i < count; ++i)
        S::store(x + i * kWidth, f(S::load(x + i * kWidth), part.first + i));
    };
    auto pairs = [&](int key) {
      return typename Math::Pairs{lanes.position, Ints{} + key, lanes.slope, lanes.salt};
    };
    if (Vec unused; scoring_.adjusts) {
      update([&](Vec v, int key) {
        return Math::adjust(scoring_, w.s.shift(), pairs(key), v, unused);
      });
    }
    if (part.is_edge) update([&](Vec v, int key) { return Base::sees(lanes, key) ? v : unseen; });

    // Four chains, because one would wait on each comparison.
    Vec highest[4] = {unseen, unseen, unseen, unseen};
    for (int i = 0; i < count; i += 4) {
#pragma GCC unroll 4
      for (int j = 0; j < 4; ++j) {
        highest[j] = Math::max(S::load(x + lesser(i + j, count - 1) * kWidth), highest[j]);
      }
    }
    const Real factor = scoring_.factor;
    const Vec peak = Math::max(lanes.a, factor * Math::max(Math::max(highest[0], highest[1]),
                                                           Math::max(highest[2], highest[3])));
    const Vec base = peak == unseen ? Vec{} : peak, correction = Math::exp2(lanes.a - base);
    Vec sum = lanes.b * correction;
    update([&](Vec v, int) {
      // Rounding the product first keeps the largest weight at 1, however large the scores are.
      const Vec weight = Math::exp2(Math::rounded(v * factor) - base);
      sum += weight;
      return weight;
    });
    if (std::memcmp(&peak, &lanes.a, sizeof(Vec)) != 0) this->scale(sums, correction);
    lanes.a = peak, lanes.b = sum;
    if (scoring_.threshold > 0)
      update([&](Vec v, int key) { return v * Math::kept(scoring_, pairs(key)); });
  }

  typename Base::Panels queries_;
  Real* const sums_;
  typename Base::Products::Block keys_, values_;
  Real* const scores_;
};

template <class Isa, class Real, Family kFamily>
void attention_forward(const AttentionProblem& p, const Context& context) {
  const int rows = TiledTask<Isa, Real>::rows_per_task(p, p.lse_count(), context);
  run_tiles<ForwardTask<Isa, Real, kFamily>>(context, p, Tiling(p, Owns::kQueries, rows, p.group()),
                                             Scoring<Real>(p));
}

}  // namespace torchkeel::cpu
