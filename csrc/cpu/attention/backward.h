// Backward attention on the CPU: one pass if its few large tasks keep the threads busy, or else
// two.
#pragma once

#include "cpu/attention/one_pass.h"

namespace torchkeel::cpu {

// What the tasks of one pass would be. Work counts pairs of a query and a key.
struct WholeHeads {
  int most_queries = 0;
  double work = 0, most_work = 0, count = 0;

  TK_INLINE explicit WholeHeads(const AttentionProblem& p) {
    for (int part = 0; part < p.parts(); ++part) {
      const Sequence s = p.sequence(part);
      const double pairs = 1.0 * s.q.length * s.k.length;
      most_queries = greater(most_queries, s.q.length), most_work = greater(most_work, pairs);
      work += pairs * p.kv_heads, count += pairs > 0 ? p.kv_heads : 0;
    }
  }

  // Two passes take a third longer, but share their work evenly.
  TK_INLINE bool suit(double threads) const {
    const double even = work / threads;
    return lesser(std::ceil(count / threads) * most_work, even + most_work) <= 1.3 * even;
  }
};

template <class Isa, class Real>
void attention_gradients(const AttentionProblem& p, const AttentionGradients& g,
                         const Context& context) {
  // A task here holds twice the tensors and sums that such a one does, and so half the rows.
  using Task = TiledTask<Isa, Real>;
  if constexpr (!Isa::kHasPairs) {
    const WholeHeads heads(p);
    if (heads.suit(clamped(useful_threads(p), 1, context.threads))) {
      const int keys = lesser(Task::rows_in_l2(p) / 2, p.k_rows + 1);
      return gradients_in_one_pass<Isa, Real>(p, g, context, round_up(keys, Task::kWidth),
                                              heads.most_queries);
    }
  }
  auto rows = [&](int64_t all) {
    return round_up(Task::rows_per_task(p, 2 * all, context) / 2, Task::kWidth);
  };
  const Scoring<Real> scoring(p.scores);
  run_tiles<BackwardTask<Isa, Real, Owns::kQueries>>(
      context, p, Tiling(p, Owns::kQueries, rows(p.lse_count()), p.group()), scoring, g);
  run_tiles<BackwardTask<Isa, Real, Owns::kKeys>>(
      context, p, Tiling(p, Owns::kKeys, rows(int64_t{p.k_items} * p.k_rows * p.kv_heads), 1),
      scoring, g);
}

}  // namespace torchkeel::cpu
