// The two small kernels of decoding: adding tokens to a cache, and merging the results of splits.
#pragma once

#include "gpu/attention/rows.h"
#include "gpu/attention/scores.cuh"
#include "gpu/early_launch.cuh"

namespace torchkeel::gpu {
namespace cache {

constexpr int kThreads = 256;

// A block merges kMergeCols of one row. The splits are shared among kMergeLanes threads for each
// column, because with few rows and many splits the time goes to waiting for one load after
// another.
template <class Real, int kMergeCols, int kMergeLanes>
__global__ void __launch_bounds__(kMergeCols* kMergeLanes)
    merge_kernel(const AttentionProblem p, const Partials<Real> partials, int splits, Real factor) {
  TK_SHARED(shared, Real[3][kMergeLanes][kMergeCols]);
  const int x = threadIdx.x % kMergeCols, y = threadIdx.x / kMergeCols;
  const int64_t rows = p.lse_count(), row = blockIdx.x;
  const int col = lesser(blockIdx.y * kMergeCols + x, p.value_size - 1);
  char* const to = p.row_of(p.out, row);
  OnlineSoftmax<Real, ExactMath<Real>> softmax;
  Real total = 0;
  auto add = [&](RowSoftmax<Real> part, Real sum, Real value) {
    const Real correction = softmax.raise(part.peak, factor), share = softmax.weight(part, factor);
    softmax.sum += share * sum;
    total = total * correction + share * value;
  };
  admit_successor(), await_predecessor();
#pragma unroll 8
  for (int i = y; i < splits; i += kMergeLanes) {
    add(partials.softmax[i * rows + row], 1, partials.out[(i * rows + row) * p.value_size + col]);
  }
  if constexpr (kMergeLanes > 1) {
    shared[0][y][x] = softmax.peak, shared[1][y][x] = softmax.sum, shared[2][y][x] = total;
    __syncthreads();
    if (y > 0) return;
    for (int i = 1; i < kMergeLanes; ++i)
      add({shared[0][i][x], 0}, shared[1][i][x], shared[2][i][x]);
  }
  store_as(p.dtype, to, col, total * softmax.normaliser());
  if (col == 0) write_softmax(p, factor, row, softmax.result());
}

template <class Real, int kCols, int kLanes>
void merge(const AttentionProblem& p, Partials<Real> partials, int splits, const Context& context) {
  const dim3 grid(checked_blocks(p.lse_count()), ceil_div(p.value_size, kCols));
  launch_early(TK_KERNEL(merge_kernel<Real, kCols, kLanes>), grid, kCols * kLanes, 0, context, p,
               partials, splits, Scoring<Real>(p.scores).factor);
}

template <class Real>
__device__ Real rotated(const AttentionProblem& p, const AppendProblem& a, const char* row, int d,
                        int64_t angles) {
  const Real x = load_as<Real>(p.dtype, row, d);
  if (d >= 2 * a.pairs) return x;
  const AppendProblem::Rotation r = a.rotation(d);
  return x * load_as<Real>(a.angle_dtype, a.cos + angles, r.pair) +
         r.sign * load_as<Real>(p.dtype, row, r.partner) *
             load_as<Real>(a.angle_dtype, a.sin + angles, r.pair);
}

template <class Real>
__device__ __forceinline__ void store_in_cache(const AttentionProblem& p, char* row, int64_t index,
                                               Real value, float divisor) {
  if (!p.has_bytes()) return store_as(p.dtype, row, index, value);
  row[index] = quantised(p.bytes, value, divisor);
}

// A thread takes one element of a new key and its value, and one of a query.
template <class Real>
__global__ void __launch_bounds__(kThreads)
    append_kernel(const AttentionProblem p, const AppendProblem a) {
  const AppendProblem::Token token = a.token(p, blockIdx.x);
  const int index = token.index, i = token.i;
  if (index < 0) return;
  const int64_t elements = int64_t{a.pairs > 0 ? p.heads : p.kv_heads} * p.widest();
  const Slot slot = i < p.appended ? a.destination(p, index, i) : Slot{-1, 0};
  for (int64_t e = blockIdx.y * kThreads + threadIdx.x; e < elements; e += gridDim.y * kThreads) {
    const int head = e / p.widest(), d = e % p.widest();
    const bool writes = slot.item >= 0 && head < p.kv_heads;
    if (writes && d < p.head_size) {
      // A key that could not be rotated must not pass for one in a later call either.
      const Real key = rotated<Real>(p, a, token.in(a.k, head), d, a.angles(p, index, i));
      store_in_cache(p, p.k.at(slot.item, slot.row, head), d * a.k_cache_step,
                     a.lacks_angles(p, index, i) ? kNan<Real> : key,
                     a.divisor(p.k_descale, index, head));
    }
    if (writes && d < p.value_size) {
      store_in_cache(p, p.v.at(slot.item, slot.row, head), d * a.v_cache_step,
                     load_as<Real>(p.dtype, token.in(a.v, head), d),
                     a.divisor(p.v_descale, index, head));
    }
    if (a.pairs > 0 && i < p.q_rows && d < p.head_size) {
      store_as(p.dtype, token.in(a.rotated_q, head), d,
               rotated<Real>(p, a, token.in(p.q, head), d, a.query_angles(p, index, i)));
    }
  }
}

}  // namespace cache

template <class Real>
void merge_splits(const AttentionProblem& p, Partials<Real> partials, int splits,
                  const Context& context) {
  splits <= 8 ? cache::merge<Real, 128, 1>(p, partials, splits, context)
              : cache::merge<Real, 32, 8>(p, partials, splits, context);
}

template <class Real>
void append_to_cache(const AttentionProblem& p, const AppendProblem& a, const Context& context) {
  if (a.tokens(p) == 0) return;
  const int64_t elements = int64_t{a.pairs > 0 ? p.heads : p.kv_heads} * p.widest();
  const dim3 grid(checked_blocks(a.tokens(p)), lesser(ceil_div(elements, cache::kThreads), 16));
  launch_kernel(TK_KERNEL(cache::append_kernel<Real>), grid, cache::kThreads, 0, context, p, a);
}

}  // namespace torchkeel::gpu
