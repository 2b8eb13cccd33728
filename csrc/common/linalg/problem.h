// Batches of square matrices, and what is asked of them.
#pragma once

#include "common/math.h"

namespace torchkeel::linalg {

// Our own kernels take matrices up to these orders.
inline constexpr int kLargestOnCpu = 32, kLargestOnGpu = 64;

// A batch of matrices with any strides.
struct Matrices {
  const void* data;
  int64_t item, row, col;

  template <class T>
  TK_INLINE const T* of(int64_t index) const {
    return static_cast<const T*>(data) + index * item;
  }
};

// Outputs are dense and column-major, as torch's are. `info` is 0 for each item that succeeded.
struct Problem {
  DType dtype;
  int64_t batch, n;
  Matrices a;
  int32_t* info;
};

// A = V diag(values) V', from A's lower triangle, with the values in ascending order. `info` is
// kNotFinite, or above 0 if the iteration did not converge.
struct EighProblem : Problem {
  static constexpr int32_t kNotFinite = -1;

  void* values;
  void* vectors;  // null if they aren't wanted
};

// A = L L', from A's lower triangle. `info` is the order of the first minor that isn't positive
// and finite.
struct CholeskyProblem : Problem {
  void* factor;
};

// A X = B, where B has `sides` columns. `info` counts the pivots up to the first that is zero.
struct SolveProblem : Problem {
  int64_t sides;
  Matrices b;
  void* x;
};

}  // namespace torchkeel::linalg
