// The gradient of a bias on sm_80 and later, at any head size. A block sums the gradients of the
// scores over the turns of one tile. Its loads have no stages: other blocks run meanwhile.
#pragma once

#include "cuda/attention/backward_rows.cuh"
#include "cuda/attention/sm80_products.cuh"
#include "cuda/attention/staged_bias.cuh"
#include "gpu/attention/bias_tile.cuh"

namespace torchkeel::cuda {
namespace sm80::bias {

constexpr int kThreads = 128, kSide = 64;

template <class T>
using Stage = BiasStage<T, Owns::kKeys, kSide / 2>;

// A turn's pairs, whose bias has come with its chunks if a Stage serves it.
template <class T>
struct TurnPairs : BlockPairs<T, Owns::kKeys, kSide / 2> {
  const Stage<T>& stage;

  __device__ __forceinline__ void add_bias(float* x, float gain) const {
    stage.serves() ? stage.add(this->direct.block, x, gain)
                   : BlockPairs<T, Owns::kKeys, kSide / 2>::add_bias(x, gain);
  }
};

union Storage {
  struct {
    alignas(128) char chunks[4][kSide * kChunkBytesPerRow];
    char bias[kThreads / 32][Stage<fp16>::kBytes];
    ColumnStatistics statistics[kSide / 16];
  } turn;
  float sums[kSide][kSide + 1];
};

template <class T>
__global__ void __launch_bounds__(kThreads, 3)
    kernel(const __grid_constant__ AttentionLaunch launch, const BiasTiling tiling) {
  constexpr int kWidth = kChunkBytesPerRow / sizeof(T), kCount = kSide / 2;
  __shared__ Storage shared;
  const AttentionProblem& p = launch.p;
  const SharedTile<T, kSide, kWidth> keys{shared_address(shared.turn.chunks)}, queries = keys + 2;
  const BiasTiling::Tile at = tiling.tile(blockIdx.x);
  const int row = threadIdx.x / 32 * 16;
  float sums[kCount] = {};
  tiling.for_each_turn(p, at, [&](const Work& w, const Block& given) TK_INLINE_LAMBDA {
    const Block block = given.part(0, kSide);
    const BackwardRows<T, Pass::kBias> rows(launch, Unfolded{}, w, row);
    const Stage<T> stage{p, w, shared.turn.bias[threadIdx.x / 32], w.row + row};
    const TurnPairs<T> pairs{{p, rows, w, block, bool(p.mask)}, stage};
    __syncwarp();
    if (stage.serves()) stage.fetch(block);
    float x[1][kCount] = {}, grads[1][kCount] = {};
    for (int col = 0; col < p.widest(); col += kWidth) {
      __syncthreads();
#pragma unroll 1
      for (int t = 0; t < 2; ++t) {
        auto load = [&](auto tile, bool of_keys, Range rows, int head) TK_INLINE_LAMBDA {
          Heads chunk = side_of(launch, of_keys, t);
          chunk.data += col * sizeof(T);
          tile.template load_rows<kThreads>(chunk, of_keys ? w.s.k : w.s.q, rows, head,
                                            p.width(t) - col);
        };
        load(keys + t, true, {w.row, w.row + w.rows}, w.head);
        load(queries + t, false, {block.first, block.first + given.size}, block.head);
      }
      load_statistics<true>(shared.turn.statistics, launch, w, block, kSide);
      commit_copies();
      wait_copies<0>();
      __syncthreads();
      multiply<Owns::kKeys>(x, keys, row, queries, 0);
      multiply<Owns::kKeys>(grads, keys + 1, row, queries + 1, 0);
    }
    rows.finish(launch, w, {block, shared.turn.statistics}, pairs, x[0], grads[0]);
#pragma unroll
    for (int e = 0; e < kCount; ++e) sums[e] += grads[0][e];
  });

  __syncthreads();
#pragma unroll
  for (int e = 0; e < kCount; ++e) {
    shared.sums[row + threadIdx.x % 32 / 4 + 8 * row_of(e)][first_col() + col_of(e)] = sums[e];
  }
  __syncthreads();
  gpu::write_bias_tile<kThreads>(launch.g.bias, at, shared.sums);
}

}  // namespace sm80::bias

template <class T>
void bias_gradient_sm80(const AttentionProblem& p, const AttentionGradients& g,
                        const Context& context) {
  using namespace sm80::bias;
  const BiasTiling tiling(g.bias, kSide, kSide);
  gpu::launch_kernel(kernel<T>, gpu::checked_blocks(tiling.count()), kThreads, 0, context,
                     AttentionLaunch(p, Tiling(p, Owns::kKeys, kSide, 1), g), tiling);
}

}  // namespace torchkeel::cuda
