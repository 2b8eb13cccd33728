// How a block's kernel writes C.
#pragma once

#include "cpu/grouped/block.h"
#include "cpu/matrix_ops.h"

namespace torchkeel::cpu {

// Writes `rows` by `cols` sums to C, from its row `first` on.
template <class Isa, class T>
void store_sums(const Matrix& c, int64_t first, const Accumulator<T>* sums, int64_t stride,
                int64_t rows, int64_t cols) {
  using Ops = MatrixOps<Isa, Accumulator<T>>;
  T* out = static_cast<T*>(c.data) + first * c.row;
  if (c.col == 1) {
    Ops::template copy<false>(out, c.row, sums, stride, rows, cols);
  } else {
    Ops::template transpose<false>(out, c.col, sums, stride, rows, cols);
  }
}

// Fetches what `store_sums` will write, so that its stores don't wait for memory one by one.
template <class Isa, class T>
void fetch_results(const Matrix& c, int64_t first, int64_t rows, int64_t cols) {
  const T* out = static_cast<const T*>(c.data) + first * c.row;
  (c.col == 1 ? Prefetcher<Isa>(out, c.row, rows, cols) : Prefetcher<Isa>(out, c.col, cols, rows))
      .finish();
}

}  // namespace torchkeel::cpu
