// With few tiles, a ragged sum lasts as long as one tile of its longest group. So long groups are
// cut into pieces. The first writes C, the others spare matrices, and a second kernel adds those,
// always in the same order.
#pragma once

#include "common/grouped/problem.h"
#include "gpu/early_launch.cuh"

namespace torchkeel::gpu {

// For a C of float32, which is dense.
struct Pieces {
  static constexpr int kMost = 16, kLeastTerms = 512, kThreads = 256, kEach = 4;

  int64_t least = 0;  // terms of a piece, but for a group's last
  float* spare = nullptr;

  Pieces() = default;

  // It takes no more than `matrices` spare ones.
  Pieces(const GroupedProblem& p, int64_t matrices, const Context& context)
      : least(greater(int64_t{kLeastTerms}, ceil_div(p.k, matrices))) {
    if (p.k > least) spare = context.allocator.get<float>(p.k / least * size(p));
  }

  TK_INLINE static int64_t size(const GroupedProblem& p) { return p.batch * p.m * p.n; }

  TK_INLINE int64_t terms(Span group) const {
    return greater(least, ceil_div(group.size(), kMost));
  }

  // Of a piece from 1 on. Groups that share no row share no matrix.
  TK_INLINE float* matrix(const GroupedProblem& p, Span group, int piece) const {
    return spare + (group.begin / least + piece - 1) * size(p);
  }

  // Narrows a tile of group `g` to one piece. False if the group has none such.
  TK_INLINE bool cut(const GroupedProblem& p, int64_t g, int piece, Gemm& tile) const {
    const Span group = p.span(g);
    tile = tile.terms(piece * terms(group), terms(group), sizeof(float));
    if (piece == 0 || tile.k <= 0) return piece == 0;
    const float* const first = static_cast<float*>(p.c.data) + g * size(p);
    tile.c.data = matrix(p, group, piece) + (static_cast<float*>(tile.c.data) - first);
    return true;
  }
};

template <class Cuts>
__global__ void __launch_bounds__(Cuts::kThreads)
    add_pieces_kernel(const GroupedProblem p, const Cuts pieces) {
  const Span group = p.span(blockIdx.y);
  const int count = ceil_div(group.size(), pieces.terms(group));
  const int64_t size = Cuts::size(p);
  const int64_t first = int64_t{blockIdx.x} * Cuts::kEach * Cuts::kThreads + threadIdx.x;
  float* const to = static_cast<float*>(p.c.data) + blockIdx.y * size;
  admit_successor(), await_predecessor();
  if (count <= 1) return;
  const float* const from = pieces.matrix(p, group, 1);
#pragma unroll
  for (int i = 0; i < Cuts::kEach; ++i) {
    const int64_t at = first + i * Cuts::kThreads;
    if (at >= size) return;
    float parts[Cuts::kMost] = {to[at]};
#pragma unroll
    for (int piece = 1; piece < Cuts::kMost; ++piece) {
      if (piece < count) parts[piece] = from[(piece - 1) * size + at];
    }
    float sum = 0;
#pragma unroll
    for (const float part : parts) sum += part;
    to[at] = sum;
  }
}

template <class Cuts>
void add_pieces(const GroupedProblem& p, const Cuts& pieces, const Context& context) {
  const dim3 grid(ceil_div(Cuts::size(p), Cuts::kEach * Cuts::kThreads), p.groups);
  launch_early(TK_KERNEL(add_pieces_kernel<Cuts>), grid, Cuts::kThreads, 0, context, p, pieces);
}

}  // namespace torchkeel::gpu
