// A block whose A has 8 bits and whose B has few columns: an expert's weights, in decoding.
//
// Too few products share an element of A to pay for a widened copy. So it is widened in a register,
// multiplied along k lane by lane, and a transpose then adds the lanes up.
#pragma once

#include "cpu/grouped/readers.h"
#include "cpu/grouped/results.h"

namespace torchkeel::cpu {

template <class Isa>
class NarrowBlock {
  using S = Simd<Isa, float>;
  using Vec = typename S::Vec;
  static constexpr int kLanes = S::kLanes, kCols = 4, kRows = kLanes / kCols;
  static constexpr int64_t kRun = 1 << kScaleBlockShift, kPass = 2048;

 public:
  static constexpr int kMostCols = 16;

  // Both operands lie along k, and A's scale holds for a whole run.
  TK_INLINE static bool suits(const ScaledGemm& g) {
    const Encoding& e = g.a.encoding;
    return g.n <= kMostCols && e.bytes != ByteType::kNone && g.a.col == 1 && g.b.col != 1 &&
           (e.cols.stride == 0 || e.cols.shift == kScaleBlockShift);
  }

  // Leaves the sums in rows of kMostCols.
  static void multiply(const ScaledGemm& g, BlockScratch& scratch, float* sums) {
    std::memset(sums, 0, round_up(g.m, kRows) * kMostCols * sizeof(float));
    const Reader<Isa, float, ScaledMatrix> right(g.b, scratch);
    for (int64_t k = 0; k < g.k; k += kPass) {
      const int64_t depth = lesser(kPass, g.k - k);
      const View<float> b = right.part(k, 0, depth, g.n);
      with_byte_type(g.a.encoding.bytes, [&](auto type) TK_INLINE_LAMBDA {
        using From = decltype(type);
        constexpr Tile kTiles[] = {tile<From, 1>, tile<From, 2>, tile<From, 3>, tile<From, 4>};
        for (int64_t i = 0; i < g.m; i += kRows) {
          for (int64_t j = 0; j < g.n; j += kCols) {
            kTiles[lesser(kCols, g.n - j) - 1](g.a.from(i, k), g.m - i, b.data + j * b.col, b.col,
                                               depth, sums + i * kMostCols + j);
          }
        }
      });
    }
  }

 private:
  using Tile = void (*)(const ScaledMatrix&, int64_t, const float*, int64_t, int64_t, float*);

  // Past A's last row, that one stands in.
  template <class From, int kCount>
  static void tile(const ScaledMatrix& a, int64_t rows_left, const float* b, int64_t b_col,
                   int64_t depth, float* to) {
    const From* rows[kRows];
    const float* scales[kRows];
    for (int i = 0; i < kRows; ++i) {
      rows[i] = reinterpret_cast<const From*>(a.at(lesser(i, rows_left - 1), 0));
      scales[i] = a.scale(lesser(i, rows_left - 1), 0);
    }
    const int64_t ahead = rows_left >= 2 * kRows ? kRows * a.row : 0;
    Vec sums[kLanes] = {};
    for (int64_t first = 0; first < depth; first += kRun) {
      Vec scale[kRows];
#pragma GCC unroll 4
      for (int i = 0; i < kRows; ++i) {
        scale[i] = S::all(scales[i][a.encoding.cols.at(first)]);
        for (int at = 0; at < kRun; at += 64) __builtin_prefetch(rows[i] + ahead + first + at);
      }
      auto add = [&](auto load) TK_INLINE_LAMBDA {
        Vec column[kCount];
#pragma GCC unroll 4
        for (int j = 0; j < kCount; ++j) column[j] = load(b + j * b_col);
#pragma GCC unroll 4
        for (int i = 0; i < kRows; ++i) {
          const Vec row = load(rows[i]) * scale[i];
#pragma GCC unroll 4
          for (int j = 0; j < kCount; ++j) sums[i * kCols + j] += row * column[j];
        }
      };
      int64_t k = first;
      for (const int64_t end = lesser(first + kRun, depth); k + kLanes <= end; k += kLanes) {
        add([&](auto* line) TK_INLINE_LAMBDA { return S::load(line + k); });
      }
      if (k < lesser(first + kRun, depth)) {
        add([&](auto* line) TK_INLINE_LAMBDA { return S::load(line + k, depth - k); });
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
  if constexpr (std::is_same_v<Input, ScaledMatrix>) {
    using Narrow = NarrowBlock<Isa>;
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
