// The engine of cpu/attention/engine.h for the instructions that multiply pairs of bf16 terms.
// Streamed rows are the A operand of both products, packed once for each, and scores are rounded to
// bf16 as they become the B operand of the second.
#pragma once

#include "cpu/arch/pairs.h"
#include "cpu/attention/backward.h"
#include "cpu/attention/bias_gradient.h"
#include "cpu/attention/forward.h"

namespace torchkeel::cpu {

template <class Isa>
class PairEngine {
  using S = pairs::S;
  using Side = pairs::Side;

 public:
  static constexpr int kWidth = 32, kStep = 256, kAlign = 32;
  static constexpr bool kOverlaps = Isa::kHasTileUnit;
  using Panel = bf16*;
  struct Block {
    bf16 *plain, *transposed;
    int width;
    int64_t panel;  // of `transposed`
  };
  using Weights = bf16*;
  using Scope = pairs::Scope;

  TK_INLINE PairEngine(Arena&, const AttentionProblem& p) : widest_(p.widest()) {}

  TK_INLINE Panel take_panel(Arena& arena, int width) const {
    return arena.take<bf16>(round_up(width, 32) * kWidth);
  }

  TK_INLINE Block take_block(Arena& arena, int width, int uses) const {
    auto take = [&](Uses use) {
      return uses & use ? arena.take<bf16>(kStep * round_up(width, 32)) : nullptr;
    };
    return {take(kMultiply), take(kAccumulate), width, 0};
  }

  TK_INLINE Weights take_weights(Arena& arena, float*) const {
    return arena.take<bf16>(kStep * kWidth);
  }

  TK_INLINE void fetch(const RowFetcher<Isa>& rows, int products) {
    ahead_ = rows;
    pace_ = ceil_div(rows.lines(), products * (kStep / 32) * ceil_div(widest_, 32));
  }

  TK_INLINE void fetch_soon(const RowFetcher<Isa>& rows) {
    soon_ = rows;
    soon_pace_ = ceil_div(rows.lines(), (kStep + widest_) / 32);
  }

  TK_INLINE void load_panel(Panel to, const char* const* rows, int count, int width) const {
    pairs::pack_lines<Side::kB>(to, Listed{rows}, count, width);
  }

  TK_INLINE void load_block(Block& to, const char* const* rows, int count) const {
    if (to.plain) pairs::pack_lines<Side::kA>(to.plain, Listed{rows}, count, to.width);
    if (to.transposed) pairs::pack_terms<Side::kA>(to.transposed, Listed{rows}, to.width, count);
    to.panel = pairs::panel_size(count);
  }

  template <class F>
  TK_INLINE static void map(Weights to, const float* scores, int lane, int count, F f) {
    to += lane / 16 * kWeightsPanel + (S::kLanes < 16 ? lane % 16 * kGroup : 0);
    auto group = [&](int64_t first, bool is_whole) TK_INLINE_LAMBDA {
      S::Vec rows[kGroup];
#pragma GCC unroll 4
      for (int r = 0; r < kGroup; ++r) {
        const int64_t i = first + r;
        const bool is_there = is_whole || (r + 1 < kGroup && i < count);
        rows[r] = is_there ? f(S::load(scores + i * kWidth + lane), i) : S::Vec{};
      }
      pairs::put(to + 16 * first, rows);
    };
    int64_t i = 0;
    for (; i + kGroup <= count; i += kGroup) group(i, true);
    for (; i < round_up(count, 32); i += kGroup) group(i, false);
  }

  TK_INLINE static void adopt(Weights to, const float* scores, int lane, int count) {
    map(to, scores, lane, count, [](S::Vec score, int) { return score; });
  }

  TK_INLINE void multiply(float* scores, Block block, int first, int count, Panel panel,
                          int lanes) {
    const int64_t size = pairs::panel_size(block.width);
    for (int i = 0; i < count; i += 32) {
      step_soon();
      pairs::Product product(scores + i * kWidth, kWidth, false, count - i, lanes);
      product.add_terms<true>({block.plain + (first + i) / 16 * size, size}, {panel, size},
                              block.width, ahead_, pace_);
      product.finish(scores + i * kWidth, kWidth);
    }
  }

  // `multiply` and `map` at once, with `f(score, vector)`: the vector unit takes each 32 rows while
  // the tile unit computes the next. `count` is a multiple of kAlign. `scores` is working space.
  template <class F>
  TK_INLINE void multiply_and_map(Weights to, float* scores, Block block, int first, int count,
                                  Panel panel, F f) {
    static_assert(!kOverlaps || (kGroup == 2 && S::kLanes == 16));
    int64_t mapped = 0;
    auto row = [&](int64_t i) TK_INLINE_LAMBDA { return scores + (i & 63) * kWidth; };
    auto map_up_to = [&](int64_t end) TK_INLINE_LAMBDA {
      for (; mapped < end; mapped += 2) {
#pragma GCC unroll 2
        for (int v = 0; v < 2; ++v) {
          const float* x = row(mapped) + 16 * v;
          pairs::put(to + v * kWeightsPanel + 16 * mapped,
                     {f(S::load(x), v), f(S::load(x + kWidth), v)});
        }
      }
    };
    const int64_t size = pairs::panel_size(block.width);
    const int share = 2 * ceil_div(16, ceil_div(block.width, 32));  // of 32 rows, for each 32 terms
    for (int i = 0; i < count; i += 32) {
      pairs::Product product(row(i), kWidth, false, 32, kWidth);
      for (int64_t at = 0; at < size; at += pairs::kTileElements) {
        product.add_terms<true>({block.plain + (first + i) / 16 * size + at, size},
                                {panel + at, size}, 32, ahead_, pace_);
        map_up_to(lesser(mapped + share, i));
      }
      product.finish(row(i), kWidth);
    }
    map_up_to(count);
  }

  TK_INLINE void accumulate(float* sums, Block block, int first, int count, Weights weights,
                            int lanes) {
    for (int d = 0; d < block.width; d += 32) {
      step_soon();
      pairs::Product product(sums + d * kWidth, kWidth, true, block.width - d, lanes);
      product.add_terms<true>({block.transposed + d / 16 * block.panel + 16 * first, block.panel},
                              {weights, kWeightsPanel}, count, ahead_, pace_);
      product.finish(sums + d * kWidth, kWidth);
    }
  }

 private:
  static constexpr int kWeightsPanel = kStep * 16, kGroup = pairs::kGroup;

  struct Listed {
    const char* const* rows;
    TK_INLINE const bf16* operator()(int64_t i) const {
      return reinterpret_cast<const bf16*>(rows[i]);
    }
  };

  TK_INLINE void step_soon() {
    for (int i = 0; i < soon_pace_; ++i) soon_.step();
  }

  const int widest_;
  RowFetcher<Isa> ahead_, soon_;
  int pace_ = 0;       // lines for each 32 terms
  int soon_pace_ = 0;  // for each 32 rows
};

}  // namespace torchkeel::cpu
