// The Product of cpu/arch/pairs.h on BFMMLA, which adds four terms to each of 2 by 2 sums.
//
// A register tile is 4 rows by 16 columns. A's rows are paired as they are loaded, which costs one
// shuffle for every eight products, and lets a group's weights be read from where they lie.
#pragma once

#include "cpu/arch/aarch64/pairs/packing.h"

namespace torchkeel::cpu::pairs {
namespace {

struct Scope {};

class Product {
 public:
  TK_INLINE Product(float* c, int64_t c_row, bool add, int64_t rows, int64_t cols)
      : c_(c), c_row_(c_row), rows_(lesser(rows, 32)), panels_(cols > 16 ? 2 : 1), add_(add) {}

  template <bool kPassing, class Fetcher>
  TK_INLINE void add_terms(Panels a, Panels b, int64_t depth, Fetcher& ahead, int pace) {
    if (depth == 0) return;
    const int steps = ceil_div(pace * ceil_div(depth, 32), ceil_div(rows_, 4) * panels_);
    for (int panel = 0; panel < panels_; ++panel) {
      for (int first = 0; first < rows_; first += 4) {
        for (int i = 0; i < steps; ++i) ahead.step();
        tile(c_ + first * c_row_ + 16 * panel, c_row_, add_,
             a.data + first / 16 * a.panel + first % 16 * a.row, a.row, a.tile,
             b.data + panel * b.panel, ceil_div(depth, 32));
      }
    }
    add_ = true;
  }

  TK_INLINE void finish(float*, int64_t) {}

 private:
  // gcc moves sums between registers from step to step, which takes the multipliers' slots. So the
  // registers are named here: v0 to v15 are the sums, and v20 to v23 four rows of A.
  [[gnu::noinline]] static void tile(float* c, int64_t c_row, bool add, const bf16* a,
                                     int64_t a_row, int64_t a_tile, const bf16* b, int64_t tiles) {
    alignas(16) float32x4_t sums[2][8];
    auto each_vector = [&](auto f) TK_INLINE_LAMBDA {
#pragma GCC unroll 8
      for (int i = 0; i < 8; ++i) {
        float* const even = c + i / 4 * 2 * c_row + i % 4 * 4;
        f(even, even + c_row, sums[i / 4][i % 4 * 2], sums[i / 4][i % 4 * 2 + 1]);
      }
    };
    each_vector([&](float* even, float* odd, auto& left, auto& right) TK_INLINE_LAMBDA {
      const float32x4_t x = add ? vld1q_f32(even) : float32x4_t{};
      const float32x4_t y = add ? vld1q_f32(odd) : float32x4_t{};
      left = lower(x, y), right = upper(x, y);
    });
    const bf16* rows[] = {a, a + a_row, a + 2 * a_row, a + 3 * a_row};
    asm volatile(R"(
        .macro columns at, top, bottom
          ldr q18, [%[b], \at]
          bfmmla v\top\().4s, v16.8h, v18.8h
          bfmmla v\bottom\().4s, v17.8h, v18.8h
        .endm
        .macro group zip, at
          \zip v16.2d, v20.2d, v21.2d
          \zip v17.2d, v22.2d, v23.2d
          columns \at, 0, 8;      columns \at+16, 1, 9;  columns \at+32, 2, 10
          columns \at+48, 3, 11;  columns \at+64, 4, 12; columns \at+80, 5, 13
          columns \at+96, 6, 14;  columns \at+112, 7, 15
        .endm
        .irp i, 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15
          ldr q\i, [%[sums], 16 * \i]
        .endr
      1:
        .irp k, 0, 16, 32, 48
          ldr q20, [%[a0], \k]; ldr q21, [%[a1], \k]; ldr q22, [%[a2], \k]; ldr q23, [%[a3], \k]
          group zip1, 16*\k
          group zip2, 16*\k+128
        .endr
        add %[a0], %[a0], %[step]; add %[a1], %[a1], %[step]
        add %[a2], %[a2], %[step]; add %[a3], %[a3], %[step]
        add %[b], %[b], 1024
        subs %[tiles], %[tiles], 1
        b.ne 1b
        .irp i, 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15
          str q\i, [%[sums], 16 * \i]
        .endr
        .purgem columns
        .purgem group
      )"
                 : [a0] "+&r"(rows[0]), [a1] "+&r"(rows[1]), [a2] "+&r"(rows[2]),
                   [a3] "+&r"(rows[3]), [b] "+&r"(b), [tiles] "+&r"(tiles)
                 : [sums] "r"(sums), [step] "r"(a_tile * sizeof(bf16))
                 : "cc", "memory", "v0", "v1", "v2", "v3", "v4", "v5", "v6", "v7", "v8", "v9",
                   "v10", "v11", "v12", "v13", "v14", "v15", "v16", "v17", "v18", "v20", "v21",
                   "v22", "v23");
    each_vector([&](float* even, float* odd, auto& left, auto& right) TK_INLINE_LAMBDA {
      vst1q_f32(even, lower(left, right));
      vst1q_f32(odd, upper(left, right));
    });
  }

  float* const c_;
  const int64_t c_row_;
  const int rows_, panels_;
  bool add_;
};

}  // namespace
}  // namespace torchkeel::cpu::pairs
