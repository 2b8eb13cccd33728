// The two matrix products that tiled attention is made of, on vector registers.
//
// The rows that a task owns lie along the lanes, in panels of kWidth. So a softmax never adds lanes
// up, and the streamed side, which is only ever broadcast, needs no transposing:
//   multiply:    scores[streamed, lanes] = streamed[streamed, head] * panel[head, lanes]
//   accumulate:  sums[head, lanes] += streamed' [head, streamed] * scores[streamed, lanes]
#pragma once

#include "cpu/attention/rows.h"

namespace torchkeel::cpu {

// Which products streamed rows are loaded for.
enum Uses { kMultiply = 1, kAccumulate = 2 };

template <class Isa, class Real>
class VectorEngine {
  using Ops = MatrixOps<Isa, Real>;
  using Io = Rows<Isa, Real>;

 public:
  // A step's scores fit in L1 beside a panel. Parts of a step start at a multiple of kAlign.
  static constexpr int kWidth = Ops::kTileCols, kStep = 96, kAlign = 1;
  // Whether products run on a unit of their own, so that there is a `multiply_and_map`.
  static constexpr bool kOverlaps = false;
  using Panel = Real*;
  struct Block {
    Real* data;
    int width, stride;
  };
  using Weights = Real*;  // scores, as `accumulate` takes them

  VectorEngine(Arena& arena, const AttentionProblem& p)
      : dtype_(p.dtype),
        widest_(p.widest()),
        rows_(arena.take<Real>(kWidth * Io::stride(widest_))) {}

  // For the time that a task uses the engine.
  struct Scope {};

  // `width` is the head size of the tensor whose rows they hold.
  Panel take_panel(Arena& arena, int width) const { return arena.take<Real>(width * kWidth); }
  Block take_block(Arena& arena, int width, int) const {
    return {arena.take<Real>(kStep * Io::stride(width)), width, Io::stride(width)};
  }
  Weights take_weights(Arena&, Real* scores) const { return scores; }

  // Has `rows` fetched in the course of the next `products` products.
  void fetch(const RowFetcher<Isa>& rows, int products) {
    ahead_ = rows;
    pace_ = ceil_div(rows.lines(), products * ceil_div(widest_ + kStep, 2 * Ops::kTileRows));
  }

  // The same for a second list, within two products.
  void fetch_soon(const RowFetcher<Isa>& rows) {
    soon_ = rows;
    soon_pace_ = ceil_div(rows.lines(), (widest_ + kStep) / Ops::kTileRows);
  }

  void load_panel(Panel to, const char* const* rows, int count, int width) const {
    load_block({rows_, width, Io::stride(width)}, rows, count);
    Ops::template transpose<true>(to, kWidth, rows_, Io::stride(width), count, width);
  }

  void load_block(Block to, const char* const* rows, int count) const {
    Io::each(rows, count, to.width * size_of(dtype_), [&](int i, const char* row) {
      Io::load(to.data + i * to.stride, dtype_, row, to.width);
    });
  }

  // Makes weights of `count` rows of one vector's scores: `f(score, row)`, called in order.
  template <class F>
  TK_INLINE static void map(Weights to, const Real* scores, int lane, int count, F f) {
#pragma GCC unroll 2
    for (int64_t i = 0; i < count; ++i) {
      Ops::S::store(to + i * kWidth + lane, f(Ops::S::load(scores + i * kWidth + lane), i));
    }
  }

  // Makes weights of the scores that `take_weights` was given, as they are.
  static void adopt(Weights, const Real*, int, int) {}

  // Both take the `count` streamed rows from `first` on.
  void multiply(Real* scores, Block block, int first, int count, Panel panel, int lanes) {
    product({block.data + first * block.stride, block.stride, 1, panel, kWidth, scores, kWidth,
             block.width, false},
            count, lanes);
  }

  void accumulate(Real* sums, Block block, int first, int count, Weights weights, int lanes) {
    product({block.data + first * block.stride, 1, block.stride, weights, kWidth, sums, kWidth,
             count, true},
            block.width, lanes);
  }

 private:
  void product(typename Ops::Operands o, int rows, int lanes) {
    typename Ops::Ahead nothing;
    for (; rows > 0; rows -= Ops::kTileRows) {
      for (int i = 0; i < pace_; ++i) ahead_.step();
      for (int i = 0; i < soon_pace_; ++i) soon_.step();
      Ops::multiply(o, lesser(rows, Ops::kTileRows), lanes, nothing);
      o.a += Ops::kTileRows * o.a_row, o.c += Ops::kTileRows * kWidth;
    }
  }

  const DType dtype_;
  const int widest_;
  Real* const rows_;
  RowFetcher<Isa> ahead_, soon_;
  int pace_ = 0, soon_pace_ = 0;  // lines for each register tile
};

// Defined by the architectures that have pairs.
template <class Isa>
class PairEngine;

template <class Isa, class Real>
using Engine = std::conditional_t<Isa::kHasPairs, PairEngine<Isa>, VectorEngine<Isa, Real>>;

}  // namespace torchkeel::cpu
