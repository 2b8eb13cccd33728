// Backward splits the work of a tile of keys where the tiles are too few to keep the GPU busy, as
// with one long sequence and few KV heads. A second kernel adds the splits' gradients, always in
// the same order.
#pragma once

#include "cuda/attention/fragments.cuh"

namespace torchkeel::cuda {

// The gradients are dense. A thread adds 16 bytes of one.
template <class T>
__global__ void add_splits_kernel(AttentionGradients parts, AttentionGradients g, int items,
                                  int splits) {
  constexpr int kCount = 16 / sizeof(T);
  using Piece = gpu::Pack<T, kCount>;
  const int64_t pieces = (blockIdx.y ? parts.v.item : parts.k.item) * items / 16;
  const int64_t index = int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
  const auto* from = reinterpret_cast<const Piece*>(blockIdx.y ? parts.v.data : parts.k.data);
  gpu::await_predecessor();
  if (index >= pieces) return;
  float sums[kCount] = {};
  for (int split = 0; split < splits; ++split) {
    const Piece piece = from[split * pieces + index];
#pragma unroll
    for (int i = 0; i < kCount; ++i) sums[i] += gpu::widen(piece.at[i]);
  }
  Piece total;
#pragma unroll
  for (int i = 0; i < kCount; ++i) total.at[i] = gpu::narrow<T>(sums[i]);
  reinterpret_cast<Piece*>(blockIdx.y ? g.v.data : g.k.data)[index] = total;
}

template <class T>
class KeySplits {
  static constexpr int kMost = 8;

 public:
  // `row_bytes` is what a tile reads and writes for each query and head, if that is to stay in L2.
  KeySplits(const AttentionProblem& p, const AttentionGradients& g, int tile_rows, int row_bytes,
            const Context& context)
      : p_(p), g_(g), parts_(g) {
    // Tiles that run at once follow each other over about as many queries as one of them takes.
    const double seen = lesser(mean_queries(p) / (p.right == 0 ? 2 : 1), 1.0 * p.left + p.right);
    for (int n = 2; n <= kMost && seen * row_bytes * p.group() / head_shares_ > 24e6; ++n) {
      if (p.group() % n == 0) head_shares_ = n;
    }
    row_shares_ = ceil_div(wanted(p, tile_rows, context), head_shares_);
    if (count() == 1) return;
    // The splits write as if each had `k_items` items of its own.
    auto allocate = [&](int width) {
      const int64_t head = sizeof(T) * width, row = head * p.kv_heads, item = row * p.k_rows;
      return Heads{context.allocator.get<char>(item * p.k_items * count()), item, row, head};
    };
    parts_.k = allocate(p.head_size), parts_.v = allocate(p.value_size);
  }

  // How many splits would keep the GPU busy. Under a causal mask the longest tile has twice the
  // mean's work, hence two for each worker.
  static int wanted(const AttentionProblem& p, int tile_rows, const Context& context) {
    const int tiles = greater(Tiling(p, Owns::kKeys, tile_rows, 1).count(), 1);
    const double by_work = mean_queries(p) * lesser(p.group() / 1024.0, 1 / 128.0);
    return clamped(lesser(ceil_div(2 * context.multiprocessors, tiles), int(by_work)), 1, kMost);
  }

  // For a pass whose tiles have so many rows and, if they are of queries, fold so many heads.
  AttentionLaunch launch(Owns owns, int rows, int fold, int step) const {
    if (owns == Owns::kQueries) return {p_, Tiling(p_, owns, rows, fold, 1, step), g_};
    Tiling tiling(p_, owns, rows, 1, row_shares_, step);
    tiling.share_heads(head_shares_);
    return {p_, tiling, parts_};
  }

  void add(const Context& context) const {
    const int64_t pieces = greater(parts_.k.item, parts_.v.item) * p_.k_items / 16;
    if (count() == 1 || pieces == 0) return;
    gpu::launch_early(add_splits_kernel<T>, dim3(ceil_div(pieces, 256), 2), 256, 0, context, parts_,
                      g_, p_.k_items, count());
  }

 private:
  int count() const { return head_shares_ * row_shares_; }

  const AttentionProblem& p_;
  const AttentionGradients& g_;
  AttentionGradients parts_;
  int head_shares_ = 1, row_shares_;
};

}  // namespace torchkeel::cuda
