// A block of grouped GEMM on vector registers, for every type and instruction set.
//
// B is converted and packed into panels one register tile wide. A is only ever broadcast, so it
// needs no packing: it is read in place where its type and layout allow, else converted a strip at
// a time. The driver makes the larger operand A, so that a group's weights are read once.
#pragma once

#include "cpu/grouped/flat_block.h"
#include "cpu/grouped/narrow_block.h"

namespace torchkeel::cpu {

template <class Isa, class T, class Input>
class VectorBlock {
  using Real = Accumulator<T>;
  using Ops = MatrixOps<Isa, Real>;
  static constexpr int kRows = Ops::kTileRows, kCols = Ops::kTileCols;
  using Read = std::conditional_t<std::is_same_v<Input, Matrix>, T, Real>;

 public:
  VectorBlock(const GemmOf<Input>& block, BlockScratch& scratch)
      : g_(block),
        a_(block.a, scratch),
        b_(block.b, scratch),
        packed_a_(reinterpret_cast<Real*>(scratch.a)),
        packed_b_(reinterpret_cast<Real*>(scratch.b)),
        sums_(reinterpret_cast<Real*>(scratch.c)),
        width_(round_up(block.n, Ops::kLanes)),
        cols_(width_ <= kCols ? width_
                              : round_up(ceil_div(width_, ceil_div(width_, kCols)), Ops::kLanes)) {}

  void run() {
    const int64_t pass = pass_depth(g_.k, round_up(g_.n, kCols) * sizeof(Real), Isa::kPackedBytes);
    const bool in_place = std::is_same_v<T, Real> && g_.c.col == 1 && g_.n == width_;
    for (int64_t k = 0; k < g_.k; k += pass) {
      const int64_t depth = lesser(pass, g_.k - k);
      pack_b(k, depth);
      for (int64_t i = 0; i < g_.m; i += kStripRows) {
        const int64_t rows = lesser(kStripRows, g_.m - i);
        if (in_place) {
          strip(i, rows, k, depth, static_cast<Real*>(g_.c.data) + i * g_.c.row, g_.c.row);
          continue;
        }
        // With one pass, every strip can use the same sums, which then stay in cache.
        Real* sums = sums_ + (pass < g_.k ? i * width_ : 0);
        if (k + depth == g_.k) fetch_results<Isa, T>(g_.c, i, rows, g_.n);
        strip(i, rows, k, depth, sums, width_);
        if (k + depth == g_.k) store_sums<Isa, T>(g_.c, i, sums, width_, rows, g_.n);
      }
    }
  }

 private:
  void pack_b(int64_t k, int64_t depth) {
    if (g_.b.col != 1) {
      for (int64_t j = 0; j < g_.n; j += cols_) {
        const int64_t cols = lesser(cols_, g_.n - j);
        const View<Read> b = b_.part(k, j, depth, cols);
        Ops::template transpose<true>(packed_b_ + j * depth, cols_, b.data, b.col, cols, depth);
      }
      return;
    }
    // A few rows at a time across all panels, so that memory is read in runs of whole lines.
    constexpr int64_t kRun = 8;
    for (int64_t i = 0; i < depth; i += kRun) {
      const int64_t rows = lesser(kRun, depth - i), next = lesser(kRun, depth - i - kRun);
      b_.template fetcher<Prefetcher<Isa>>(k + i + kRun, 0, next, g_.n).finish();
      const View<Read> b = b_.part(k + i, 0, rows, g_.n);
      for (int64_t j = 0; j < g_.n; j += cols_) {
        Ops::template copy<true>(packed_b_ + j * depth + i * cols_, cols_, b.data + j, b.row, rows,
                                 lesser(cols_, g_.n - j));
      }
    }
  }

  // Adds the terms from k on to `rows` rows of sums, which start at row i of the block.
  void strip(int64_t i, int64_t rows, int64_t k, int64_t depth, Real* sums, int64_t stride) {
    const bool along_k = g_.a.col == 1;
    typename Ops::Operands o{packed_a_, 1,      kStripRows, nullptr, cols_,
                             nullptr,   stride, depth,      k > 0};
    typename Ops::Ahead ahead;
    auto fetch = [&](int64_t first, int64_t most) TK_INLINE_LAMBDA {
      ahead = a_.template fetcher<decltype(ahead)>(first, k, lesser(most, g_.m - first), depth);
    };
    if (!along_k) {
      const View<Read> a = a_.part(i, k, rows, depth);
      Ops::template copy<true>(packed_a_, kStripRows, a.data, a.col, depth, rows);
      fetch(i + rows, kStripRows);
    }
    for (int64_t r = 0; r < rows; r += kRows) {
      const int64_t count = lesser(kRows, rows - r);
      if (along_k) {
        const View<Read> a = a_.part(i + r, k, count, depth);
        fetch(i + r + kRows, kRows);
        o.a_col = 1;
        if constexpr (std::is_same_v<Read, Real>) {
          o.a = a.data, o.a_row = a.row;
        } else {
          o.a_row = round_up(depth, 16);
          Ops::template copy<true>(packed_a_, o.a_row, a.data, a.row, count, depth);
        }
      } else {
        o.a = packed_a_ + r;
      }
      for (int64_t j = 0; j < g_.n; j += cols_) {
        o.b = packed_b_ + j * depth;
        o.c = sums + r * stride + j;
        Ops::multiply(o, count, lesser(cols_, g_.n - j), ahead);
      }
    }
  }

  const GemmOf<Input> g_;
  const Reader<Isa, Read, Input> a_, b_;
  Real* const packed_a_;
  Real* const packed_b_;
  Real* const sums_;
  const int64_t width_;
  const int64_t cols_;  // of a panel: equal shares, because a narrow tile is a slow one
};

template <class Isa, class T, class Input>
void vector_block(const GemmOf<Input>& block, BlockScratch& scratch) {
  static_assert(Isa::kPackedBytes <= kMostPackedBytes);
  if (run_if_flat<Isa, T>(block, scratch) || run_if_narrow<Isa, T>(block, scratch)) return;
  VectorBlock<Isa, T, Input>(block, scratch).run();
}

}  // namespace torchkeel::cpu
