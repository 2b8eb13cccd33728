// The gradient of a bias on any GPU. A block sums the gradients of the scores over the turns of one
// tile.
#pragma once

#include "gpu/attention/bias_tile.cuh"
#include "gpu/attention/portable_backward.cuh"

namespace torchkeel::gpu {
namespace portable {

template <class Tile, class Real = typename Tile::Real>
__global__ void __launch_bounds__(kThreads)
    bias_kernel(const AttentionProblem p, const AttentionGradients g, const Scoring<Real> scoring,
                const BiasTiling tiling) {
  TK_SHARED(tile, Tile);
  const BiasTiling::Tile at = tiling.tile(blockIdx.x);
  typename Tile::Scores sums = {};
  tiling.for_each_turn(p, at, [&](const Work& w, const Block& block) TK_INLINE_LAMBDA {
    const int r = threadIdx.x;
    if (r < Tile::kOwn) find_rows(tile.own_rows, p, g, w, true, r < w.rows, w.row + r, w.head);
    if (r < kStep) {
      find_rows(tile.streamed_rows, p, g, w, false, r < block.size, block.first + r, block.head);
    }
    typename Tile::Scores x, grads;
    tile.multiply(p, 0, x);
    tile.multiply(p, 1, grads);
    const auto scorer = scorer_of<ExactMath<Real>>(scoring, w.s, block.head);
#pragma unroll
    for (int i = 0; i < Tile::kRows; ++i) {
#pragma unroll
      for (int j = 0; j < kCols; ++j) {
        const int key = w.row + Tile::row(i), query = block.first + Tile::col(j);
        if (Tile::row(i) < w.rows && w.seen_by(key).has(query) &&
            p.mask.sees(w.s.index, block.head, query, key)) {
          sums[i][j] += differentiate(p, g, scoring, scorer, w.s, block.head, query, key, x[i][j],
                                      grads[i][j]);
        }
      }
    }
  });

  tile.share(sums);
  write_bias_tile<kThreads>(g.bias, at, tile.weights);
}

}  // namespace portable

template <class Real>
void find_bias_gradient(const AttentionProblem& p, const AttentionGradients& g,
                        const Context& context) {
  using namespace portable;
  // It keeps no sums over a head, so one tile serves every head size.
  using Shape = Tile<Real, sizeof(Real) == 4 ? 4 : 1, kChunk>;
  const BiasTiling tiling(g.bias, Shape::kOwn, kStep);
  launch_kernel(TK_KERNEL(bias_kernel<Shape>), checked_blocks(tiling.count()), kThreads, 0, context,
                p, g, Scoring<Real>(p.scores), tiling);
}

}  // namespace torchkeel::gpu
