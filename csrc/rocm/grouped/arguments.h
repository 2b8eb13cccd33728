// From a grouped problem to the arguments of CK's GEMM pipeline. Plain code.
#pragma once

#include "common/grouped/problem.h"
#include "rocm/rows.h"

namespace torchkeel::rocm {

// Whether every operand is made of whole, aligned pieces, however the offsets divide the rows.
inline bool suits_ck(const GroupedProblem& p) {
  const bool ragged_m = p.ragged == GroupedProblem::Ragged::kM;
  auto aligned = [&](const GroupedProblem::Operand& o, bool along_rows) {
    const int64_t strides =
        (along_rows ? o.row : o.col) | (p.batch > 1 ? o.batch : 0) | (p.groups > 1 ? o.group : 0);
    return reinterpret_cast<uintptr_t>(o.data) % 16 == 0 && strides % kPiece == 0;
  };
  // CK counts the terms of a sum in an int.
  return p.k <= 1 << 30 && ((ragged_m ? p.k : p.m) | p.n) % kPiece == 0 && aligned(p.a, ragged_m) &&
         aligned(p.b, p.b.col == 1) && aligned(p.c, true);
}

// One tile's matrices, as they lie in memory. One that lies along the depth has the terms of the
// sum as its columns, and any other has them as its rows.
struct GemmArguments {
  EvenRows a, b, c;

  TK_INLINE GemmArguments(const Gemm& g, bool a_along, bool b_along)
      : a(a_along ? rows_of(g.a, g.m, g.k) : rows_of(g.a.transposed(), g.k, g.m)),
        b(b_along ? rows_of(g.b.transposed(), g.n, g.k) : rows_of(g.b, g.k, g.n)),
        c(rows_of(g.c, g.m, g.n)) {}

 private:
  TK_INLINE static EvenRows rows_of(const Matrix& matrix, int rows, int cols) {
    return {rows, cols, static_cast<char*>(matrix.data), matrix.row * 2};
  }
};

}  // namespace torchkeel::rocm
