// Where the keys make too few tiles to keep the GPU busy, as with one long sequence and few KV
// heads, the backward pass splits each tile's queries. A second kernel adds the splits' gradients,
// always in the same order.
#pragma once

#include "cuda/attention/fragments.cuh"
#include "cuda/context.h"
#include "gpu/early_launch.cuh"

namespace torchkeel::cuda {

class KeySplits {
 public:
  // Under a causal mask the longest tile has twice the mean's work, hence two for each worker.
  KeySplits(const AttentionProblem& p, int tile_rows, const Context& context) {
    const int tiles = greater(Tiling(p, Owns::kKeys, tile_rows, 1).count(), 1);
    const double by_work = mean_queries(p) * lesser(p.group() / 1024.0, 1 / 128.0);
    count_ = clamped(lesser(ceil_div(2 * context.multiprocessors, tiles), int(by_work)), 1, 8);
  }

  int count() const { return count_; }

  // Where the splits write a gradient, as if each had `k_items` items of its own.
  Heads parts_of(const Heads& gradient, int width, const AttentionProblem& p,
                 const Context& context) const {
    if (count_ == 1) return gradient;
    const int64_t head = 2 * width, row = head * p.kv_heads, item = row * p.k_rows;
    return {context.allocator.get<char>(item * p.k_items * count_), item, row, head};
  }

 private:
  int count_;
};

// The gradients are dense. A thread adds eight elements of one.
template <class T>
__global__ void add_splits_kernel(AttentionGradients parts, AttentionGradients g, int items,
                                  int splits) {
  using Piece = gpu::Pack<T, 8>;
  const int64_t pieces = (blockIdx.y ? parts.v.item : parts.k.item) * items / 16;
  const int64_t index = int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
  const auto* from = reinterpret_cast<const Piece*>(blockIdx.y ? parts.v.data : parts.k.data);
  gpu::await_predecessor();
  if (index >= pieces) return;
  float sums[8] = {};
  for (int split = 0; split < splits; ++split) {
    const Piece piece = from[split * pieces + index];
#pragma unroll
    for (int i = 0; i < 8; ++i) sums[i] += gpu::widen(piece.at[i]);
  }
  Piece total;
#pragma unroll
  for (int i = 0; i < 8; ++i) total.at[i] = gpu::narrow<T>(sums[i]);
  reinterpret_cast<Piece*>(blockIdx.y ? g.v.data : g.k.data)[index] = total;
}

template <class T>
void add_splits(const AttentionProblem& p, const AttentionGradients& parts,
                const AttentionGradients& g, int splits, const Context& context) {
  const int64_t pieces = greater(parts.k.item, parts.v.item) * p.k_items / 16;
  gpu::launch_early(add_splits_kernel<T>, dim3(ceil_div(pieces, 256), 2), 256, context, parts, g,
                    p.k_items, splits);
}

}  // namespace torchkeel::cuda
