// A block whose B has few columns: A is then an expert's weights, in decoding.
//
// Too few products share an element of A to pay for a widened copy, or for a broadcast. So it is
// widened in a register, multiplied along k lane by lane, and a transpose then adds the lanes up.
#pragma once

#include "cpu/grouped/readers.h"
#include "cpu/grouped/results.h"

namespace torchkeel::cpu {

template <class Isa, class T, class Input>
class NarrowBlock {
  static constexpr bool kScaled = std::is_same_v<Input, ScaledMatrix>;
  using S = Simd<Isa, float>;
  using Vec = typename S::Vec;
  static constexpr int kLanes = S::kLanes, kCols = 4, kRows = kLanes / kCols;
  static constexpr int64_t kRun = 1 << kScaleBlockShift, kPass = 2048;

 public:
  static constexpr int kMostCols = 16;

  // Both operands lie along k, and any scale of A holds for a whole run.
  TK_INLINE static bool suits(const GemmOf<Input>& g) {
    if (g.a.col != 1 || g.b.col == 1) return false;
    if constexpr (kScaled) {
      const Encoding& e = g.a.encoding;
      return g.n <= kMostCols && e.bytes != ByteType::kNone &&
             (e.cols.stride == 0 || e.cols.shift == kScaleBlockShift);
    } else {
      // A second tile of columns pays only where it spares a widened copy.
      const bool takes_two = sizeof(T) == 2 && kLanes >= 8 && g.k >= 32 * kLanes;
      return g.n <= (takes_two ? 2 * kCols : kCols) && g.k >= 8 * kLanes;
    }
  }

  // Leaves the sums in rows of kMostCols.
  static void multiply(const GemmOf<Input>& g, BlockScratch& scratch, float* sums) {
    std::memset(sums, 0, round_up(g.m, kRows) * kMostCols * sizeof(float));
    for (int64_t k = 0; k < g.k; k += kPass) {
      const int64_t depth = lesser(kPass, g.k - k);
      const View<float> b = widened(g.b, k, depth, g.n, scratch);
      auto as = [&](auto type) TK_INLINE_LAMBDA {
        using From = decltype(type);
        constexpr Tile kTiles[] = {tile<From, 1>, tile<From, 2>, tile<From, 3>, tile<From, 4>};
        for (int64_t i = 0; i < g.m; i += kRows) {
          for (int64_t j = 0; j < g.n; j += kCols) {
            kTiles[lesser(kCols, g.n - j) - 1](g.a.from(i, k, sizeof(From)), g.m - i,
                                               b.data + j * b.col, b.col, depth,
                                               sums + i * kMostCols + j);
          }
        }
      };
      if constexpr (kScaled) {
        with_byte_type(g.a.encoding.bytes, as);
      } else {
        as(T{});
      }
    }
  }

 private:
  using Tile = void (*)(const Input&, int64_t, const float*, int64_t, int64_t, float*);

  TK_INLINE static View<float> widened(const Input& b, int64_t k, int64_t depth, int64_t cols,
                                       BlockScratch& scratch) {
    if constexpr (kScaled) {
      return Reader<Isa, float, Input>(b, scratch).part(k, 0, depth, cols);
    } else {
      float* const to = reinterpret_cast<float*>(scratch.b);
      const int64_t stride = round_up(depth, 16) + 16;
      const T* const from = static_cast<const T*>(b.data) + k;
      MatrixOps<Isa, float>::template copy<true>(to, stride, from, b.col, cols, depth);
      return {to, 1, stride};
    }
  }

  // Past A's last row, that one stands in.
  template <class From, int kCount>
  static void tile(const Input& a, int64_t rows_left, const float* b, int64_t b_col, int64_t depth,
                   float* to) {
    const From* rows[kRows];
    [[maybe_unused]] const float* scales[kRows];
    for (int i = 0; i < kRows; ++i) {
      const int64_t row = lesser(i, rows_left - 1);
      if constexpr (kScaled) {
        rows[i] = reinterpret_cast<const From*>(a.at(row, 0)), scales[i] = a.scale(row, 0);
      } else {
        rows[i] = static_cast<const From*>(a.data) + row * a.row;
      }
    }
    const int64_t ahead = rows_left >= 2 * kRows ? kRows * a.row : 0;
    Vec sums[kLanes] = {};
    for (int64_t first = 0; first < depth; first += kRun) {
      const int64_t end = lesser(first + kRun, depth);
#pragma GCC unroll 4
      for (int i = 0; i < kRows; ++i) {
        for (int64_t k = first; k < end; k += 64 / sizeof(From))
          __builtin_prefetch(rows[i] + ahead + k);
      }
      Vec run[kRows][kCount] = {};
      auto add = [&](int i, Vec part, int64_t k, int64_t count) TK_INLINE_LAMBDA {
#pragma GCC unroll 4
        for (int j = 0; j < kCount; ++j) run[i][j] += part * S::load(b + j * b_col + k, count);
      };
      int64_t k = first;
      for (; k + 2 * kLanes <= end; k += 2 * kLanes) {
#pragma GCC unroll 4
        for (int i = 0; i < kRows; ++i) {
          Vec two[2];
          S::load_two(rows[i] + k, two);
          add(i, two[0], k, kLanes), add(i, two[1], k + kLanes, kLanes);
        }
      }
      for (; k < end; k += kLanes) {
#pragma GCC unroll 4
        for (int i = 0; i < kRows; ++i) add(i, S::load_rest(rows[i] + k, end - k), k, end - k);
      }
#pragma GCC unroll 4
      for (int i = 0; i < kRows; ++i) {
        float scale = 1;
        if constexpr (kScaled) scale = scales[i][a.encoding.cols.at(first)];
#pragma GCC unroll 4
        for (int j = 0; j < kCount; ++j)
          sums[i * kCols + j] += run[i][j] * S::template kShortfall<From> * scale;
      }
    }
    const Vec totals = S::sum_each(sums);
    for (int i = 0; i < kRows; ++i) {
      for (int j = 0; j < kCols; ++j) to[i * kMostCols + j] += totals[i * kCols + j];
    }
  }
};

// Says whether the block was such a one.
template <class Isa, class T, class Input>
bool run_if_narrow(const GemmOf<Input>& g, BlockScratch& scratch) {
  // Instructions for pairs take plain operands as they are, but multiply a whole vector of columns.
  constexpr bool kPairsWin = Isa::kHasPairs && (Isa::kHasTileUnit || Isa::kBytes < 64);
  if constexpr (std::is_same_v<Input, ScaledMatrix> || (!kPairsWin && sizeof(T) <= 4)) {
    using Narrow = NarrowBlock<Isa, T, Input>;
    if (Narrow::suits(g)) {
      float* const sums = reinterpret_cast<float*>(scratch.c);
      Narrow::multiply(g, scratch, sums);
      store_sums<Isa, T>(g.c, 0, sums, Narrow::kMostCols, g.m, g.n);
      return true;
    }
  }
  return false;
}

}  // namespace torchkeel::cpu
