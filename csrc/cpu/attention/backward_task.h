// One tile of backward attention on the CPU. Each side has two tensors: q and the output's
// gradient, or k and v. A tile of queries leaves their statistics behind, and a tile of keys needs
// those.
#pragma once

#include "cpu/attention/task.h"

namespace torchkeel::cpu {

// Writes a query's statistics, and returns their index.
template <class Isa, class Real>
int64_t prepare_query(const AttentionProblem& p, const AttentionGradients& g,
                      const Scoring<Real>& scoring, const Sequence& s, int position, int head) {
  using S = Simd<Isa, Real>;
  Real out[kMostHeadSize], grad[kMostHeadSize], dot = 0;
  static_assert(kMostHeadSize % S::kLanes == 0);
  // Queries come in order, and this is the first read of their rows.
  const int later = lesser(position + 8, s.q.length - 1), bytes = p.value_size * size_of(p.dtype);
  Rows<Isa, Real>::prefetch(row_at(p.out, s.q, later, head), bytes);
  Rows<Isa, Real>::prefetch(row_at(g.out, s.q, later, head), bytes);
  Rows<Isa, Real>::load(out, p.dtype, row_at(p.out, s.q, position, head), p.value_size);
  Rows<Isa, Real>::load(grad, p.dtype, row_at(g.out, s.q, position, head), p.value_size);
  typename S::Vec products = {};
  for (int d = 0; d < p.value_size; d += S::kLanes)
    products += S::load(out + d) * S::load(grad + d);
  for (int lane = 0; lane < S::kLanes; ++lane) dot += products[lane];
  const int64_t index = p.lse_index(s, position, head);
  write_statistics<Real>(p, g, scoring, 0, index, head, dot);
  return index;
}

template <class Isa, class Real, Owns kOwns>
class BackwardTask : TiledTask<Isa, Real, kOwns> {
  using Base = TiledTask<Isa, Real, kOwns>;
  using Base::engine_, Base::p_, Base::scoring_, Base::kLanes, Base::kWidth, Base::kStep;
  using typename Base::Lanes, typename Base::Math, typename Base::Part, typename Base::S,
      typename Base::Vec, typename Base::Ints, typename Base::Sums;
  static constexpr bool kKeys = kOwns == Owns::kKeys;

 public:
  BackwardTask(Arena& arena, const AttentionProblem& p, const Tiling& tiling,
               const Scoring<Real>& scoring, const AttentionGradients& g)
      : Base(arena, p, tiling, scoring),
        g_(g),
        statistics_(static_cast<const RowStatistics<Real>*>(g.statistics)),
        peaks_(static_cast<const Real*>(g.peaks)),
        own_{this->take_panels(arena, p.head_size), this->take_panels(arena, p.value_size)},
        streamed_{
            engine_.take_block(arena, p.head_size, kMultiply | kAccumulate),
            engine_.take_block(arena, p.value_size, kKeys ? kMultiply | kAccumulate : kMultiply)},
        sums_(
            this->take_sums(arena, p.head_size, kKeys ? int64_t{p.q_rows} * p.group() : p.k_rows)),
        value_sums_(kKeys ? this->take_sums(arena, p.value_size, int64_t{p.q_rows} * p.group())
                          : Sums{}),
        scores_(arena.take<Real>(kStep * kWidth)),
        grads_(arena.take<Real>(kStep * kWidth)),
        weights_(engine_.take_weights(arena, scores_)),
        score_grads_(engine_.take_weights(arena, grads_)) {}

  void run(const Work& w) {
    run(w, [](auto&&...) {});
  }

  // Also calls `share(own rows, streamed rows, the gradients of their scores)` for each part.
  template <class Share>
  void run(const Work& w, Share share) {
    [[maybe_unused]] const typename Base::Products::Scope scope;
    const Extent &own = kKeys ? w.s.k : w.s.q, &other = kKeys ? w.s.q : w.s.k;
    const Heads queries[] = {p_.q, g_.out}, keys[] = {p_.k, p_.v};
    this->describe_rows(w, [&](Lanes& lanes, int i, int position, int head) {
      if constexpr (!kKeys) describe_query(w, lanes, i, position, head);
    });
    for (int panel = 0; panel * kWidth < w.rows; ++panel) {
      for (int t = 0; t < 2; ++t)
        this->load_own(w, own_[t], panel, kKeys ? keys[t] : queries[t], own);
    }
    this->clear(w, sums_, sums_.recent);
    if constexpr (kKeys) this->clear(w, value_sums_, value_sums_.recent);
    auto unchanged = [](const Lanes&) { return S::all(1); };
    auto settle = [&] {
      this->settle(w, sums_, unchanged);
      if constexpr (kKeys) this->settle(w, value_sums_, unchanged);
    };

    auto locate = [&](int position, int head, const char*& one, const char*& two) {
      const Heads* tensors = kKeys ? queries : keys;
      one = row_at(tensors[0], other, position, head);
      two = row_at(tensors[1], other, position, head);
    };
    auto no_more = [](const char** list, bool, bool) { return list; };
    this->stream(w, streamed_, kKeys ? 4 : 3, locate, no_more, settle, [&](const Part& part) {
      add(w, part);
      const int row = part.panel * kWidth;
      share(Range{row, row + part.lanes}, Block{part.first, part.count, part.head}, score_grads_);
    });

    this->store(w, kKeys ? g_.k : g_.q, own, sums_,
                [&](const Lanes&) { return S::all(scoring_.scale); });
    if constexpr (kKeys) this->store(w, g_.v, own, value_sums_, unchanged);
  }

 private:
  void describe_query(const Work& w, Lanes& lanes, int i, int position, int head) const {
    const int64_t index = prepare_query<Isa>(p_, g_, scoring_, w.s, position, head);
    lanes.peak[i] = peaks_[index];
    lanes.lse[i] = statistics_[index].lse, lanes.delta[i] = statistics_[index].delta;
    if (!scoring_.is_plain()) lanes.scorer.set(scoring_, w.s, head, i);
  }

  void add(const Work& w, const Part& part) {
    const int row = part.panel * kWidth;
    if (kKeys && !scoring_.is_plain() && std::exchange(streamed_head_, part.head) != part.head) {
      for (int i = 0; i < kLanes; ++i) streamed_scorer_.set(scoring_, w.s, part.head, i);
    }
    engine_.multiply(scores_, streamed_[0], part.offset, part.count, own_[0].at[part.panel],
                     part.lanes);
    engine_.multiply(grads_, streamed_[1], part.offset, part.count, own_[1].at[part.panel],
                     part.lanes);
    this->load_bias(w, part);
    for (int lane = 0; lane < part.lanes; lane += kLanes) {
      const Lanes lanes = this->lanes_[(part.panel * kWidth + lane) / kLanes];
      scoring_.is_plain() && !part.is_edge() ? differentiate<true>(w, part, lanes, lane)
                                             : differentiate<false>(w, part, lanes, lane);
    }
    if constexpr (kKeys) {
      engine_.accumulate(value_sums_.recent + value_sums_.at(row), streamed_[1], part.offset,
                         part.count, weights_, part.lanes);
    }
    engine_.accumulate(sums_.recent + sums_.at(row), streamed_[0], part.offset, part.count,
                       score_grads_, part.lanes);
  }

  // Turns one vector's column of products into weights, and the weights' gradients into the
  // scores'.
  template <bool kPlain>
  void differentiate(const Work& w, const Part part, const Lanes& lanes, int lane) const {
    const Scoring<Real> scoring = scoring_;
    const Scorer<Math> scorer = kKeys ? streamed_scorer_ : lanes.scorer;
    typename Scorer<Math>::Pair pair{lanes.position, lanes.position};
    const int64_t index = kKeys ? p_.lse_index(w.s, part.first, part.head) : 0;
    const RowStatistics<Real>* const known = statistics_ + index;
    const Real* const peaks = peaks_ + index;
    Real* const x = scores_ + lane;
    const Real* const bias = this->bias_ + lane;
    const int first = part.first;
    Vec peak = lanes.peak, lse = lanes.lse, delta = lanes.delta;
    engine_.map(score_grads_, grads_, lane, part.count, [&](Vec grad, int64_t i) TK_INLINE_LAMBDA {
      if constexpr (kKeys) {
        peak = S::all(peaks[i]), lse = S::all(known[i].lse), delta = S::all(known[i].delta);
      }
      Vec score = S::load(x + i * kWidth), kept = S::all(1);
      if constexpr (!kPlain) {
        (kKeys ? pair.query : pair.key) = Ints{} + int(first + i);
        if (scoring.has(feature::kDropout)) kept = scorer.kept(scoring, pair);
      }
      grad = grad * kept - delta;
      if constexpr (!kPlain) {
        score = scorer.score(scoring, score, pair, grad);
        if (scoring.has(feature::kBias)) score += S::load(bias + i * kWidth);
      }
      Vec weight = Math::exp2((score - peak) * scoring.factor - lse);
      if constexpr (!kPlain) weight = this->sees(part, lanes, lane, i) ? weight : Vec{};
      if constexpr (kKeys) S::store(x + i * kWidth, weight * kept);
      return weight * grad;
    });
    if constexpr (kKeys) engine_.adopt(weights_, scores_, lane, part.count);
  }

  const AttentionGradients& g_;
  const RowStatistics<Real>* const statistics_;
  const Real* const peaks_;
  typename Base::Panels own_[2];
  typename Base::Products::Block streamed_[2];
  const Sums sums_, value_sums_;
  Real *const scores_, *const grads_;
  const typename Base::Products::Weights weights_, score_grads_;
  // Of the queries that are being streamed.
  Scorer<Math> streamed_scorer_{};
  int streamed_head_ = -1;
};

}  // namespace torchkeel::cpu
