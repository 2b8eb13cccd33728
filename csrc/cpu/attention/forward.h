// Forward attention on the CPU, with an online softmax. A task owns up to 512 queries, in which the
// heads that share a KV head lie side by side.
#pragma once

#include <cmath>

#include "cpu/attention/task.h"

namespace torchkeel::cpu {

template <class Isa, class Real, Family kFamily>
class ForwardTask : TiledTask<Isa, Real> {
  using Base = TiledTask<Isa, Real>;
  using Base::engine_, Base::p_, Base::scoring_, Base::kLanes, Base::kVectors, Base::kWidth,
      Base::kStep;
  using typename Base::Lanes, typename Base::Math, typename Base::Part, typename Base::S,
      typename Base::Vec, typename Base::Ints;

 public:
  ForwardTask(Arena& arena, const AttentionProblem& p, const Tiling& tiling,
              const Scoring<Real>& scoring)
      : Base(arena, p, tiling, scoring),
        queries_(this->take_panels(arena, p.head_size)),
        sums_(this->take_sums(arena, p.value_size, p.k_rows)),
        streamed_{engine_.take_block(arena, p.head_size, kMultiply),
                  engine_.take_block(arena, p.value_size, kAccumulate)},
        scores_(arena.take<Real>(kStep * kWidth)),
        weights_(engine_.take_weights(arena, scores_)) {}

  void run(const Work& w) {
    [[maybe_unused]] const typename Base::Products::Scope scope;
    this->describe_rows(w, [&](Lanes& lanes, int i, int, int head) {
      if (!scoring_.is_plain()) lanes.scorer.set(scoring_, w.s, head, i);
      lanes.peak[i] = scoring_.sink(w, head), lanes.settled_peak[i] = -kInfinity<Real>;
      lanes.sum[i] = lanes.peak[i] != -kInfinity<Real>;
    });
    this->clear(w, sums_, sums_.recent);
    descale_ = p_.product_descale(w.s.index, w.head);

    auto locate = [&](int position, int, const char*& key, const char*& value) {
      const Slot slot = p_.template slot<kFamily>(w.s, position);
      key = p_.k.at(slot.item, slot.row, w.head), value = p_.v.at(slot.item, slot.row, w.head);
    };
    // A panel of queries is loaded when first needed, so that its fetching hides behind the others.
    auto also = [&](const char** list, bool is_first, bool is_last) {
      if (is_first) list = this->list_own(list, p_.q, w.s.q, kWidth, w.rows);
      return is_last ? this->list_own(list, p_.out, w.s.q, 0, w.rows) : list;
    };
    int loaded = 0;
    auto settle = [&] {
      this->settle(w, sums_, [&](Lanes& lanes) {
        const Vec correction =
            Math::exp2((lanes.settled_peak - Math::base(lanes.peak)) * scoring_.factor);
        lanes.settled_sum = lanes.settled_sum * correction + std::exchange(lanes.sum, Vec{});
        lanes.settled_peak = lanes.peak;
        return correction;
      });
    };
    this->stream(w, streamed_, 2, locate, also, settle, [&](const Part& part) {
      for (; loaded <= part.panel; ++loaded) this->load_own(w, queries_, loaded, p_.q, w.s.q);
      Real* sums = sums_.recent + sums_.at(part.panel * kWidth);
      if (!try_overlapped(part)) {
        multiply(part, part.count);
        score(w, part);
        for (int lane = 0; lane < part.lanes; lane += kLanes) weigh(part, lane, sums);
      }
      engine_.accumulate(sums, streamed_[1], part.offset, part.count, weights_, part.lanes);
    });

    auto sum_of = [](const Lanes& lanes) { return lanes.settled_sum + lanes.sum; };
    const Real gain = p_.v_descale.at(w.s.index, w.head);
    this->store(w, p_.out, w.s.q, sums_, [&](const Lanes& lanes) {
      return sum_of(lanes) == 0 ? Vec{} : gain / sum_of(lanes);
    });
    for (int r = 0; r < w.rows; ++r) {
      const Lanes& lanes = this->lanes_[r / kLanes];
      const int i = r % kLanes;
      write_softmax<Real>(p_, scoring_.factor, p_.lse_index(w.s, lanes.position[i], lanes.head[i]),
                          {lanes.peak[i], std::log2(sum_of(lanes)[i])});
    }
  }

 private:
  TK_INLINE void multiply(const Part& part, int count) {
    engine_.multiply(scores_, streamed_[0], part.offset, count, queries_.at[part.panel],
                     part.lanes);
  }

  // Makes a part's weights while its products are still being computed, and so from the peaks that
  // are known beforehand. If the weights come out too large, the softmax is left as it was.
  bool try_overlapped(const Part& part) {
    if constexpr (Base::Products::kOverlaps) {
      constexpr int kAlign = Base::Products::kAlign;
      if (!scoring_.is_plain() || descale_ != 1 || part.is_edge() || part.count % kAlign != 0)
        return false;
      Lanes* const lanes = this->lanes_ + part.panel * kVectors;
      Vec peak[kVectors], sum[kVectors] = {};
      Ints fresh = {};
      for (int v = 0; v < kVectors; ++v)
        peak[v] = lanes[v].peak, fresh |= peak[v] == -kInfinity<Real>;
      // A row that has seen no key yet starts from the peak of the first few.
      if (S::any(fresh)) {
        multiply(part, kAlign);
        for (int v = 0; v < kVectors; ++v)
          peak[v] = peak[v] == -kInfinity<Real> ? highest(scores_ + v * kLanes, kAlign) : peak[v];
      }
      const Real factor = scoring_.factor;
      engine_.multiply_and_map(weights_, scores_, streamed_[0], part.offset, part.count,
                               queries_.at[part.panel], [&](Vec x, int v) TK_INLINE_LAMBDA {
                                 const Vec weight = Math::exp2((x - peak[v]) * factor);
                                 sum[v] += weight;
                                 return weight;
                               });
      // What the slack lets a step add up to. A NaN fails too.
      constexpr Real kMost = kStep << int(Math::kSlack);
      for (int v = 0; v < kVectors; ++v) {
        if (S::any(~(sum[v] <= kMost))) return false;
      }
      for (int v = 0; v < kVectors; ++v) lanes[v].peak = peak[v], lanes[v].sum += sum[v];
      return true;
    }
    return false;
  }

  // Makes scores of a part's products.
  void score(const Work& w, const Part& part) {
    const bool has_bias = scoring_.has(feature::kBias);
    // Where the gain is the only change, it is made as the bias is added.
    const bool gains_late = has_bias && !scoring_.has(feature::kSoftcap | feature::kAlibi);
    for (int lane = 0; lane < part.lanes; lane += kLanes) {
      if (descale_ != 1)
        update(lane, {0, part.count}, [by = descale_](Vec v, int) { return v * by; });
      if (gains_late || !scoring_.has(feature::kGain)) continue;
      const Lanes& lanes = this->lanes_[(part.panel * kWidth + lane) / kLanes];
      const Scorer<Math> scorer = lanes.scorer;
      Scorer<Math>::for_each_change(scoring_, [&](auto change) TK_INLINE_LAMBDA {
        Vec unused = {};
        update(lane, {0, part.count},
               [&](Vec v, int i) { return change(scorer, v, pair(part, lanes, i), unused); });
      });
    }
    if (!has_bias) return;
    // It rounds as Scorer does.
    this->for_each_bias(
        w, part,
        [x = scores_, gain = gains_late ? scoring_.gain : 1](int64_t at, Vec bias)
            TK_INLINE_LAMBDA { S::store(x + at, (S::load(x + at) * gain + 0) + bias); });
  }

  TK_INLINE static typename Scorer<Math>::Pair pair(const Part& part, const Lanes& lanes, int i) {
    return {lanes.position, Ints{} + (part.first + i)};
  }

  // Replaces some rows of one vector's scores by `f(score, row)`.
  template <class F>
  TK_INLINE void update(int lane, Range rows, F f) const {
    Real* const x = scores_ + lane;
    for (int i = rows.begin; i < rows.end; ++i)
      S::store(x + i * kWidth, f(S::load(x + i * kWidth), i));
  }

  // Turns one vector's column of scores into weights, and brings its sums up to date with them.
  void weigh(const Part& part, int lane, Real* sums) const {
    Lanes& lanes = this->lanes_[(part.panel * kWidth + lane) / kLanes];
    auto mask = [&](Vec v, int i) {
      return this->sees(part, lanes, lane, i) ? v : S::all(-kInfinity<Real>);
    };
    update(lane, {0, part.open.begin}, mask);
    update(lane, {part.open.end, part.count}, mask);

    const Real factor = scoring_.factor;
    if (const Vec peak = highest(scores_ + lane, part.count);
        S::any((peak - lanes.peak) * factor > Math::kSlack)) {
      const Vec raised = Math::max(lanes.peak, peak);
      const Vec correction = Math::exp2((lanes.peak - Math::base(raised)) * factor);
      if (S::any(lanes.sum != 0)) this->scale(sums + lane, sums_.width, correction);
      lanes.peak = raised, lanes.sum *= correction;
    }

    const Vec base = Math::base(lanes.peak);
    Vec sum = {};
    auto weight = [&](Vec v, int) TK_INLINE_LAMBDA {
      const Vec result = Math::exp2((v - base) * factor);
      sum += result;
      return result;
    };
    if (scoring_.has(feature::kDropout)) {
      const Scorer<Math> scorer = lanes.scorer;
      engine_.map(weights_, scores_, lane, part.count, [&](Vec v, int i) {
        return weight(v, i) * scorer.kept(scoring_, pair(part, lanes, i));
      });
    } else {
      engine_.map(weights_, scores_, lane, part.count, weight);
    }
    lanes.sum += sum;
  }

  TK_INLINE static Vec highest(const Real* column, int count) {
    // Four chains, because one would wait on each comparison.
    const Vec unseen = S::all(-kInfinity<Real>);
    Vec chains[4] = {unseen, unseen, unseen, unseen};
    for (; count >= 4; count -= 4, column += 4 * kWidth) {
#pragma GCC unroll 4
      for (int j = 0; j < 4; ++j) chains[j] = Math::max(S::load(column + j * kWidth), chains[j]);
    }
    for (; count > 0; --count, column += kWidth) chains[0] = Math::max(S::load(column), chains[0]);
    return Math::max(Math::max(chains[0], chains[1]), Math::max(chains[2], chains[3]));
  }

  typename Base::Panels queries_;
  const typename Base::Sums sums_;
  typename Base::Products::Block streamed_[2];  // keys, values
  Real* const scores_;
  const typename Base::Products::Weights weights_;
  Real descale_ = 1;  // of the products
};

template <class Isa, class Real, Family kFamily>
void attention_forward(const AttentionProblem& p, const Context& context) {
  const int rows = TiledTask<Isa, Real>::rows_per_task(p, p.lse_count(), context);
  run_tiles<ForwardTask<Isa, Real, kFamily>>(context, p, Tiling(p, Owns::kQueries, rows, p.group()),
                                             Scoring<Real>(p.scores));
}

}  // namespace torchkeel::cpu
