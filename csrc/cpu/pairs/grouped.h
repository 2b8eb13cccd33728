// A block of grouped GEMM in bf16, for the instructions that multiply pairs of terms.
//
// B is packed once and stays in L2. A goes past in strips of 32 rows, each fetched while the one
// before it is multiplied. Where A is a group's weights stored [n, k], it needs no packing.
#pragma once

#include "cpu/arch/pairs.h"
#include "cpu/grouped/flat_block.h"
#include "cpu/grouped/narrow_block.h"

namespace torchkeel::cpu {

namespace pairs {
namespace {
// Packs a matrix. One of `line_stride` and `term_stride` is 1.
template <Side kSide>
void pack(bf16* to, const bf16* from, int64_t line_stride, int64_t term_stride, int64_t lines,
          int64_t depth) {
  if (term_stride == 1) {
    pack_lines<kSide>(to, [=](int64_t i) { return from + i * line_stride; }, lines, depth);
  } else {
    pack_terms<kSide>(to, [=](int64_t k) { return from + k * term_stride; }, lines, depth);
  }
}
}  // namespace
}  // namespace pairs

// The instructions add each pair of terms to a running sum, whose error grows with its length. So
// after this many passes it is moved to a total, and starts again.
inline constexpr int64_t kPassesInRun = 16;

template <class Isa, class T, class Input>
void pair_block(const GemmOf<Input>& g, BlockScratch& scratch) {
  if (run_if_flat<Isa, T>(g, scratch) || run_if_narrow<Isa, T>(g, scratch)) return;
  const Reader<Isa, T, Input> left(g.a, scratch), right(g.b, scratch);
  bf16* const packed_a = reinterpret_cast<bf16*>(scratch.a);
  bf16* const packed_b = reinterpret_cast<bf16*>(scratch.b);
  const int64_t width = round_up(g.n, 32);
  const int64_t pass = pass_depth(g.k, width * sizeof(T), Isa::kPackedBytes);
  // A strip has 32 lines to fetch for each step of 32 terms, shared among the block's columns.
  constexpr int kStreams = 8;
  using Fetcher = Prefetcher<Isa, kStreams>;
  const int pace = ceil_div(32 / kStreams, width / 32);
  [[maybe_unused]] const pairs::Scope scope;

  for (int64_t k = 0; k < g.k; k += pass) {
    const int64_t depth = lesser(pass, g.k - k), panel = pairs::panel_size(depth);
    const int64_t run = k / pass / kPassesInRun, place = k / pass % kPassesInRun;
    const bool is_last = k + depth == g.k;
    auto fetcher = [&](int64_t i) {
      return left.template fetcher<Fetcher>(i, k, lesser(32, g.m - i), depth);
    };
    // No product hides the wait for B and the first strip, but prefetches overlap more than loads.
    if (g.b.row == 1) {
      if (g.a.col == 1) fetcher(0).finish();
      for (int64_t j = 0; j < g.n; j += 32) {
        const int64_t cols = lesser(32, g.n - j);
        right.template fetcher<Fetcher>(k, j, depth, cols).finish();
        const View<T> b = right.part(k, j, depth, cols);
        pairs::pack<pairs::Side::kB>(packed_b + j / 16 * panel, b.data, b.col, b.row, cols, depth);
      }
    } else if constexpr (const View<T> b = right.part(k, 0, depth, g.n); !Isa::kHasTileUnit) {
      auto term_at = [&](int64_t term) {
        const T* line = b.data + term * b.row;
        if (term + 32 < depth) Prefetcher<Isa>(line + 32 * b.row, 0, 1, g.n).finish();
        return line;
      };
      pairs::pack_terms<pairs::Side::kB>(packed_b, term_at, g.n, depth);
    } else {
      pairs::pack<pairs::Side::kB>(packed_b, b.data, b.col, b.row, g.n, depth);
    }

    for (int64_t i = 0; i < g.m; i += 32) {
      const int64_t rows = lesser(32, g.m - i);
      const View<T> a = left.part(i, k, rows, depth);
      // Whole tiles that lie along k are loaded from where they are.
      const int64_t direct = a.col == 1 && rows == 32 ? depth / 32 * 32 : 0, rest = depth - direct;
      if (rest > 0)
        pairs::pack<pairs::Side::kA>(packed_a, a.data + direct, a.row, a.col, rows, rest);

      Fetcher ahead = fetcher(i + 32);
      if (is_last) fetch_results<Isa, T>(g.c, i, rows, g.n);
      float* sums = reinterpret_cast<float*>(scratch.c) + (pass < g.k ? i * width : 0);
      for (int64_t j = 0; j < g.n; j += 32) {
        const bf16* columns = packed_b + j / 16 * panel;
        pairs::Product product(sums + j, width, place > 0, rows, g.n - j);
        product.add_terms<true>({a.data, 16 * a.row, a.row, 32}, {columns, panel}, direct, ahead,
                                pace);
        product.add_terms<false>({packed_a, pairs::panel_size(rest)},
                                 {columns + 16 * direct, panel}, rest, ahead, pace);
        product.finish(sums + j, width);
      }
      if (is_last ? run > 0 : place == kPassesInRun - 1) {
        float* const totals = sums + kBlockRows * kBlockCols;
        for (int64_t e = 0; e < rows * width; ++e) totals[e] = sums[e] + (run > 0 ? totals[e] : 0);
        sums = totals;
      }
      if (is_last) store_sums<Isa, T>(g.c, i, sums, width, rows, g.n);
    }
  }
}

}  // namespace torchkeel::cpu
