// Forward attention on any GPU, with an online softmax. A block owns a tile of queries, in which
// the heads that share a KV head lie side by side.
#pragma once

#include "gpu/attention/guard.cuh"
#include "gpu/attention/portable_tile.cuh"
#include "gpu/attention/unused.cuh"

namespace torchkeel::gpu {
namespace portable {

// For a tile that another kernel has computed: whether a row's log-sum-exp is too large to stand
// for its softmax. Otherwise that is where the softmax is taken from.
template <class Real>
__device__ bool has_large_peak(const AttentionProblem& p, const Tiling& tiling, const Work& w,
                               Real factor) {
  bool is_large = false;
  if (const int r = threadIdx.x; r < w.rows) {
    const int64_t index = p.lse_index(w.s, tiling.position(w.row + r), tiling.head(w, w.row + r));
    const Real lse = static_cast<const Real*>(p.lse)[index] * Real(kLog2E);
    is_large = fabs(lse) > kLargePeak && lse != -kInfinity<Real>;
    if (p.softmax) static_cast<RowSoftmax<Real>*>(p.softmax)[index] = {lse / factor, 0};
  }
  return sync_any(is_large);
}

template <class Tile, Family kFamily, class Real = typename Tile::Real>
__global__ void __launch_bounds__(kThreads)
    forward_kernel(const AttentionProblem p, const Scoring<Real> scoring, const Tiling tiling,
                   const Partials<Real> partials, Scope scope) {
  using Math = ExactMath<Real>;
  TK_SHARED(tile, Tile);
  const Work w = tiling.work(p, blockIdx.x);
  if (w.rows <= 0) return;
  if (scope == Scope::kLargePeaks && !has_large_peak(p, tiling, w, scoring.factor)) return;
  if (const int r = threadIdx.x; r < Tile::kOwn) {
    tile.own_rows[0][r] =
        r < w.rows ? row_at(p.q, w.s.q, tiling.position(w.row + r), tiling.head(w, w.row + r))
                   : nullptr;
  }
  // Decoding has the longest sums, and registers to spare.
  using Sum = std::conditional_t<kFamily == Family::kDecode && sizeof(Real) == 4, CarriedSum, Real>;
  typename Tile::template Sums<Sum> sums = {};
  Sum weights[Tile::kRows] = {};
  OnlineSoftmax<Real, Math> softmax[Tile::kRows];
#pragma unroll
  for (int i = 0; i < Tile::kRows; ++i) {
    softmax[i].peak = scoring.sink(w, tiling.head(w, w.row + Tile::row(i)));
    weights[i] += Real(Tile::col(0) == 0 && softmax[i].peak != -kInfinity<Real>);
  }

  for (Blocks blocks(w, kStep); tiling.seek(p, w, blocks); blocks.next()) {
    const int first = blocks->first;
    if (const int r = threadIdx.x; r < kStep) {
      const bool exists = r < blocks.count();
      const Slot slot = exists ? p.slot<kFamily>(w.s, first + r) : Slot{};
      tile.streamed_rows[0][r] = exists ? p.k.at(slot.item, slot.row, w.head) : nullptr;
      tile.streamed_rows[1][r] = exists ? p.v.at(slot.item, slot.row, w.head) : nullptr;
    }
    typename Tile::Scores scores;
    tile.multiply(p, 0, scores);
    if (p.has_bytes()) {
      const float descale = p.product_descale(w.s.index, w.head);
      for (auto& line : scores) {
        for (Real& score : line) score *= descale;
      }
    }
#pragma unroll
    for (int i = 0; i < Tile::kRows; ++i) {
      const int row = w.row + Tile::row(i), query = tiling.position(row),
                head = tiling.head(w, row);
      const auto scorer = scorer_of<Math>(scoring, w.s, head);
      const Range seen = Tile::row(i) < w.rows ? w.seen_by(query) : Range{};
      Real highest = -kInfinity<Real>, unused = 0;
#pragma unroll
      for (int j = 0; j < kCols; ++j) {
        const int key = first + Tile::col(j);
        scores[i][j] =
            seen.has(key) && p.mask.sees(w.s.index, head, query, key)
                ? score_of(scoring, scorer, w.s, head, {query, key}, scores[i][j], unused)
                : -kInfinity<Real>;
        highest = fmax(highest, scores[i][j]);
      }
      for (int mask = 1; mask < 16; mask *= 2) highest = fmax(highest, exchange(highest, mask));
      const Real correction = softmax[i].raise(highest, scoring.factor);
      for (Sum& sum : sums[i]) sum *= correction;
      weights[i] *= correction;
      Real step = 0;
#pragma unroll
      for (int j = 0; j < kCols; ++j) {
        step += scores[i][j] = softmax[i].weight(scores[i][j], scoring.factor);
        if (scoring.has(feature::kDropout)) {
          scores[i][j] *= scorer.kept(scoring, {query, first + Tile::col(j)});
        }
      }
      weights[i] += step;
    }
    tile.accumulate(p, 1, scores, sums);
  }

  const float descale = p.v_descale.at(w.s.index, w.head);
#pragma unroll
  for (int i = 0; i < Tile::kRows; ++i) {
    softmax[i].sum = Real(weights[i]);
    for (int mask = 1; mask < 16; mask *= 2) softmax[i].sum += exchange(softmax[i].sum, mask);
    if (Tile::row(i) >= w.rows) continue;
    const int row = w.row + Tile::row(i), query = tiling.position(row), head = tiling.head(w, row);
    const int64_t index = w.split * p.lse_count() + p.lse_index(w.s, query, head);
    const bool partial = kFamily == Family::kDecode && partials.out != nullptr;
    char* to = partial ? reinterpret_cast<char*>(partials.out + index * p.value_size)
                       : row_at(p.out, w.s.q, query, head);
    Tile::store(partial ? DType::kFp32 : p.dtype, to, p.value_size, sums[i],
                softmax[i].normaliser() * descale);
    if (Tile::col(0) > 0) continue;
    if (partial) {
      partials.softmax[index] = softmax[i].result();
    } else {
      write_softmax(p, scoring.factor, index, softmax[i].result());
    }
  }
}

}  // namespace portable

template <Family kFamily>
void attention_portable(const AttentionProblem& p, Scope scope, const Context& context) {
  using namespace portable;
  constexpr bool kDecodes = kFamily == Family::kDecode;
  with_tile<kDecodes>(p, [&](auto* tile) {
    using Tile = std::remove_pointer_t<decltype(tile)>;
    using Real = typename Tile::Real;
    const int tiles = Tiling(p, Owns::kQueries, Tile::kOwn, p.group()).count();
    const int splits = kDecodes && scope == Scope::kAll
                           ? choose_splits(p, tiles, 4 * context.multiprocessors, kStep)
                           : 1;
    const Tiling tiling(p, Owns::kQueries, Tile::kOwn, p.group(), splits, kStep);
    const Partials<Real> partials = allocate_partials<Real>(p, splits, context);
    launch_kernel(TK_KERNEL(forward_kernel<Tile, kFamily>), tiling.count(), kThreads, 0, context, p,
                  Scoring<Real>(p.scores), tiling, partials, scope);
    if constexpr (kDecodes) {
      if (splits > 1) merge_splits(p, partials, splits, context);
    }
  });
}

}  // namespace torchkeel::gpu
