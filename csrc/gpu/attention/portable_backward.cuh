// The two passes of backward attention on any GPU. Each side has two tensors: q and the output's
// gradient, or k and v. Their two products give the scores and the gradient of the weights.
#pragma once

#include "gpu/attention/portable_tile.cuh"

namespace torchkeel::gpu {
namespace portable {

// Points a thread's entry of `rows` at a row of each of one side's tensors.
template <class Rows>
__device__ __forceinline__ void find_rows(Rows& rows, const AttentionProblem& p,
                                          const AttentionGradients& g, const Work& w, bool keys,
                                          bool exists, int position, int head) {
  const Extent extent = keys ? w.s.k : w.s.q;
  rows[0][threadIdx.x] = exists ? row_at(keys ? p.k : p.q, extent, position, head) : nullptr;
  rows[1][threadIdx.x] = exists ? row_at(keys ? p.v : g.out, extent, position, head) : nullptr;
}

// Turns a pair's product into its weight, and that one's gradient into the product's, less the
// scale. Returns the gradient of the score.
template <class Real>
__device__ __forceinline__ Real differentiate(const AttentionProblem& p,
                                              const AttentionGradients& g,
                                              const Scoring<Real>& scoring,
                                              const Scorer<ExactMath<Real>>& scorer,
                                              const Sequence& s, int head, int query, int key,
                                              Real& x, Real& grad) {
  const int64_t index = p.lse_index(s, query, head);
  const auto known = static_cast<const RowStatistics<Real>*>(g.statistics)[index];
  const Real peak = static_cast<const Real*>(g.peaks)[index];
  const Real kept = scoring.has(feature::kDropout) ? scorer.kept(scoring, {query, key}) : 1;
  const Real centred = grad = grad * kept - known.delta;
  const Real score = score_of(scoring, scorer, s, head, {query, key}, x, grad);
  const Real weight = exp2((score - peak) * scoring.factor - known.lse);
  x = weight * kept, grad *= weight;
  return weight * centred;
}

// Which gradients of the owned rows a launch finds: of q or k, of v, or both.
enum Finds { kOfScores = 1, kOfValues = 2, kOfBoth = 3 };

// clang 19 may move a register aside while some lanes are switched off, and so lose theirs. On
// AMD's GPUs, sums that would not fit into the registers together take a launch each.
#if defined(__HIPCC__)
template <class Tile>
constexpr bool kFitsBoth = sizeof(typename Tile::template Sums<>) <= 256;
#else
template <class Tile>
constexpr bool kFitsBoth = true;
#endif

template <class Tile, Owns kOwns, Finds kFinds, class Real = typename Tile::Real>
__global__ void __launch_bounds__(kThreads)
    backward_kernel(const AttentionProblem p, const AttentionGradients g,
                    const Scoring<Real> scoring, const Tiling tiling, Scope scope) {
  constexpr bool kKeys = kOwns == Owns::kKeys;
  constexpr bool kScores = kFinds & kOfScores, kValues = kFinds & kOfValues;
  TK_SHARED(tile, Tile);
  if (scope == Scope::kLargePeaks && *g.has_peaks == 0) return;
  const Work w = tiling.work(p, blockIdx.x);
  if (w.rows <= 0) return;
  if (const int r = threadIdx.x; r < Tile::kOwn) {
    find_rows(tile.own_rows, p, g, w, kKeys, r < w.rows, tiling.position(w.row + r),
              tiling.head(w, w.row + r));
  }
  typename Tile::template Sums<> sums = {}, value_sums = {};

  for (Blocks<kOwns> blocks(w, kStep); tiling.seek(p, w, blocks); blocks.next()) {
    if (const int r = threadIdx.x; r < kStep) {
      find_rows(tile.streamed_rows, p, g, w, !kKeys, r < blocks.count(), blocks->first + r,
                blocks->head);
    }
    typename Tile::Scores weights, grads;
    tile.multiply(p, 0, weights);
    tile.multiply(p, 1, grads);
#pragma unroll
    for (int i = 0; i < Tile::kRows; ++i) {
      const int row = w.row + Tile::row(i), own = tiling.position(row);
      const int head = kKeys ? blocks->head : tiling.head(w, row);
      const auto scorer = scorer_of<ExactMath<Real>>(scoring, w.s, head);
#pragma unroll
      for (int j = 0; j < kCols; ++j) {
        const int other = blocks->first + Tile::col(j);
        const int query = kKeys ? other : own, key = kKeys ? own : other;
        if (Tile::row(i) < w.rows && w.seen_by(own).has(other) &&
            p.mask.sees(w.s.index, head, query, key)) {
          differentiate(p, g, scoring, scorer, w.s, head, query, key, weights[i][j], grads[i][j]);
        } else {
          weights[i][j] = grads[i][j] = 0;
        }
      }
    }
    if constexpr (kValues) tile.accumulate(p, 1, weights, value_sums);
    if constexpr (kScores) tile.accumulate(p, 0, grads, sums);
  }

#pragma unroll
  for (int i = 0; i < Tile::kRows; ++i) {
    if (Tile::row(i) >= w.rows) continue;
    const int row = w.row + Tile::row(i), own = tiling.position(row), head = tiling.head(w, row);
    if constexpr (kScores) {
      Tile::store(p.dtype, row_at(kKeys ? g.k : g.q, kKeys ? w.s.k : w.s.q, own, head), p.head_size,
                  sums[i], scoring.scale);
    }
    if constexpr (kValues)
      Tile::store(p.dtype, row_at(g.v, w.s.k, own, head), p.value_size, value_sums[i], 1);
  }
}

}  // namespace portable

template <Owns kOwns>
void attention_backward_portable(const AttentionProblem& p, const AttentionGradients& g,
                                 Scope scope, const Context& context) {
  using namespace portable;
  with_tile<false>(p, [&](auto* tile) {
    using Tile = std::remove_pointer_t<decltype(tile)>;
    using Real = typename Tile::Real;
    const Tiling tiling(p, kOwns, Tile::kOwn, kOwns == Owns::kKeys ? 1 : p.group());
    if (tiling.count() == 0) return;
    constexpr Finds kFirst = kOwns == Owns::kKeys && kFitsBoth<Tile> ? kOfBoth : kOfScores;
    const Scoring<Real> scoring(p.scores);
    launch_kernel(TK_KERNEL(backward_kernel<Tile, kOwns, kFirst>), tiling.count(), kThreads, 0,
                  context, p, g, scoring, tiling, scope);
    if constexpr (kOwns == Owns::kKeys && kFirst != kOfBoth) {
      launch_kernel(TK_KERNEL(backward_kernel<Tile, kOwns, kOfValues>), tiling.count(), kThreads, 0,
                    context, p, g, scoring, tiling, scope);
    }
  });
}

}  // namespace torchkeel::gpu
