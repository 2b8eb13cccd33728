// The Product of cpu/arch/pairs.h on AVX-512's dot product of pairs.
#pragma once

#include "cpu/arch/x86_64/pairs/packing.h"

namespace torchkeel::cpu::pairs {
namespace {

struct Scope {};

class Product {
 public:
  TK_INLINE Product(float* c, int64_t c_row, bool add, int64_t rows, int64_t cols)
      : c_(c), c_row_(c_row), rows_(lesser(rows, 32)), is_wide_(cols > 16), add_(add) {}

  template <bool kPassing, class Fetcher>
  TK_INLINE void add_terms(Panels a, Panels b, int64_t depth, Fetcher& ahead, int pace) {
    if (depth == 0) return;
    is_wide_ ? add_strips<2>(a, b, depth, ahead, pace) : add_strips<1>(a, b, depth, ahead, pace);
    add_ = true;
  }

  TK_INLINE void finish(float*, int64_t) {}

 private:
  // Enough independent sums to cover the instruction's latency.
  static constexpr int kRows = 8;

  template <int kVectors, class Fetcher>
  void add_strips(Panels a, Panels b, int64_t depth, Fetcher& ahead, int pace) const {
    // Every strip passes over the terms, so they take turns to fetch.
    const int strips = ceil_div(rows_, kRows);
    int wait = 1;
    for (int first = 0; first < rows_; first += kRows) {
      float* const c = c_ + first * c_row_;
      S::Vec sums[kRows][kVectors];
      auto each_sum = [&](auto f) TK_INLINE_LAMBDA {
#pragma GCC unroll 16
        for (int i = 0; i < kRows * kVectors; ++i) f(i / kVectors, i % kVectors);
      };
      each_sum([&](int i, int v) TK_INLINE_LAMBDA {
        sums[i][v] = add_ ? S::load(c + i * c_row_ + 16 * v) : S::Vec{};
      });
      const bf16 *left = a.data + first / 16 * a.panel + first % 16 * a.row, *right = b.data;
      for (int64_t k = 0; k < depth; k += 32, left += a.tile, right += b.tile) {
        if (--wait == 0) {
          for (int i = 0; i < pace; ++i) ahead.step();
          wait = strips;
        }
        const bf16 *x = left, *y = right;
        for (const bf16* const end = x + lesser(depth - k, 32); x < end; x += 2, y += b.row) {
          each_sum([&](int i, int v) TK_INLINE_LAMBDA {
            int32_t pair;
            std::memcpy(&pair, x + i * a.row, sizeof(pair));
            sums[i][v] = _mm512_dpbf16_ps(sums[i][v], (__m512bh)_mm512_load_si512(y + v * b.panel),
                                          (__m512bh)_mm512_set1_epi32(pair));
          });
        }
      }
      each_sum([&](int i, int v)
                   TK_INLINE_LAMBDA { S::store(c + i * c_row_ + 16 * v, sums[i][v]); });
    }
  }

  float* const c_;
  const int64_t c_row_;
  const int rows_;
  const bool is_wide_;
  bool add_;
};

}  // namespace
}  // namespace torchkeel::cpu::pairs
