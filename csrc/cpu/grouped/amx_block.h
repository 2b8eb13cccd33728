// A block of grouped GEMM in bf16 on AMX.
//
// B is packed once and stays in L2. A goes past in strips of 32 rows, each fetched while the one
// before it is multiplied. Where A is a group's weights stored [n, k], packing it is a plain copy.
#pragma once

#include "cpu/amx_ops.h"
#include "cpu/grouped/vector_block.h"

namespace torchkeel::cpu {

template <class T>
void amx_block(const Gemm& g, BlockScratch& scratch) {
  bf16* const packed_a = reinterpret_cast<bf16*>(scratch.a);
  bf16* const packed_b = reinterpret_cast<bf16*>(scratch.b);
  const int64_t width = round_up(g.n, 32);
  const int64_t pass = pass_depth(g.k, width * sizeof(T));
  // A strip has 32 lines to fetch for each step of 32 terms, shared among the block's columns.
  const int prefetches = ceil_div(32, width / 32);
  const amx::Tiles tiles;

  for (int64_t k = 0; k < g.k; k += pass) {
    const int64_t depth = lesser(pass, g.k - k), panel = amx::panel_size(depth);
    const T* b = static_cast<const T*>(g.b.data) + k * g.b.row;
    amx::pack<amx::Side::kB>(packed_b, b, g.b.col, g.b.row, g.n, depth);

    for (int64_t i = 0; i < g.m; i += 32) {
      const int64_t rows = lesser(32, g.m - i), next_rows = lesser(32, g.m - i - 32);
      const T* a = static_cast<const T*>(g.a.data) + i * g.a.row + k * g.a.col;
      amx::pack<amx::Side::kA>(packed_a, a, g.a.row, g.a.col, rows, depth);

      Prefetcher<Amx> ahead;
      if (next_rows > 0 && g.a.col == 1) ahead = {a + 32 * g.a.row, g.a.row, next_rows, depth};
      if (next_rows > 0 && g.a.col != 1) ahead = {a + 32, g.a.col, depth, next_rows};
      float* sums = reinterpret_cast<float*>(scratch.c) + (pass < g.k ? i * width : 0);
      for (int64_t j = 0; j < g.n; j += 32) {
        amx::multiply(sums + j, width, packed_a, panel, packed_b + j / 16 * panel, panel, depth,
                      k > 0, ahead, prefetches);
      }
      if (k + depth == g.k) store_sums<Amx, T>(g.c, i, sums, width, rows, g.n);
    }
  }
}

}  // namespace torchkeel::cpu
