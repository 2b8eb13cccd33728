// The one problem behind grouped_mm, grouped_bmm and grouped_outer: for each group and each batch
// item, C[m, n] = A[m, k] B[k, n], where the groups divide either m or k among themselves.
#pragma once

#include "common/indices.h"

namespace torchkeel {

// Strides count elements.
struct Matrix {
  void* data;
  int64_t row, col;

  TK_INLINE Matrix transposed() const { return {data, col, row}; }

  TK_INLINE Matrix from(int64_t i, int64_t j, int element_size) const {
    return {static_cast<char*>(data) + (i * row + j * col) * element_size, row, col};
  }
};

// One matrix product. Each operand has stride 1 in one of its dimensions.
template <class Input>
struct GemmOf {
  Input a, b;
  Matrix c;
  int64_t m, n, k;

  // The same result, computed as C' = B' A'.
  TK_INLINE GemmOf transposed() const {
    return {b.transposed(), a.transposed(), c.transposed(), n, m, k};
  }

  // The part that gives at most `rows` by `cols` of C, from (i, j) on.
  TK_INLINE GemmOf tile(int64_t i, int64_t j, int64_t rows, int64_t cols, int element_size) const {
    return {a.from(i, 0, element_size), b.from(0, j, element_size), c.from(i, j, element_size),
            lesser(rows, m - i),        lesser(cols, n - j),        k};
  }

  // The part of the sum that has at most `count` terms, from `first` on.
  TK_INLINE GemmOf terms(int64_t first, int64_t count, int element_size) const {
    return {a.from(0, first, element_size), b.from(first, 0, element_size), c, m, n,
            lesser(count, k - first)};
  }
};

using Gemm = GemmOf<Matrix>;

struct GroupedProblem {
  enum class Ragged {
    kM,  // A and C have `m` rows in all, and each group has its own B. a.col and c.col are 1.
    kK,  // the sum has `k` terms in all, and each group has its own C. a.row, b.col, c.col are 1.
  };

  struct Operand {
    void* data;
    int64_t group, batch, row, col;

    TK_INLINE Matrix at(int64_t g, int64_t item, int element_size) const {
      return {static_cast<char*>(data) + (g * group + item * batch) * element_size, row, col};
    }
  };

  DType dtype;
  Ragged ragged;
  Indices ends;
  int64_t groups, batch, m, n, k;
  Operand a, b, c;

  TK_INLINE int64_t rows() const { return ragged == Ragged::kM ? m : k; }

  // Where m is ragged, the rows past the last offset are one more group, whose sum has no terms.
  TK_INLINE int64_t parts() const { return groups + (ragged == Ragged::kM); }

  // Offsets are clamped, so no value in them can lead outside a tensor. What a bad one touches is
  // then overwritten with NaN; see gpu/grouped/bad_offsets.cuh.
  TK_INLINE int64_t first_row(int64_t g) const {
    return g == 0 ? 0 : clamped(ends[g - 1], 0, rows());
  }

  TK_INLINE Span span(int64_t g) const {
    const int64_t begin = first_row(g);
    return {begin, g == groups ? rows() : greater(begin, first_row(g + 1))};
  }

  TK_INLINE Gemm gemm(int64_t g, Span span, int64_t item, int element_size) const {
    const int e = element_size;
    Gemm result{a.at(g, item, e), b.at(g, item, e), c.at(g, item, e), m, n, k};
    if (ragged == Ragged::kM) {
      result = result.tile(span.begin, 0, span.size(), n, e);
      if (g == groups) result.k = 0;
    } else {
      result.a = result.a.from(0, span.begin, e);
      result.b = result.b.from(span.begin, 0, e);
      result.k = span.size();
    }
    return result;
  }
};

}  // namespace torchkeel
