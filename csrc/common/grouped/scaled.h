// grouped_mm with weights of 8 bits, and perhaps activations too. Each element is multiplied by its
// scale as it is widened, so every layout of the scales is the same product.
#pragma once

#include "common/bytes.h"
#include "common/grouped/problem.h"

namespace torchkeel {

// A block of scales has 1 << kScaleBlockShift elements a side.
inline constexpr int kScaleBlockShift = 7;

// How an operand is stored, beyond its address and strides.
struct Encoding {
  // Element `i` of a dimension has the scale at `(i >> shift) * stride`.
  struct Axis {
    int64_t stride;
    int shift;

    TK_INLINE int64_t at(int64_t i) const { return (i >> shift) * stride; }
    // Whether a block's side has one scale throughout.
    TK_INLINE bool is_steady() const { return stride == 0 || shift >= kScaleBlockShift; }
  };

  ByteType bytes;
  DType dtype;          // where it is not of 8 bits
  const float* scales;  // null there
  int64_t group;
  Axis rows, cols;

  TK_INLINE int element_size() const { return bytes == ByteType::kNone ? size_of(dtype) : 1; }
};

// The part of one group's matrix from (top, left) on. Strides count elements.
struct ScaledMatrix {
  const char* data;
  int64_t row, col, top, left;
  Encoding encoding;

  TK_INLINE ScaledMatrix transposed() const {
    const Encoding& e = encoding;
    return {data, col, row, left, top, {e.bytes, e.dtype, e.scales, e.group, e.cols, e.rows}};
  }

  TK_INLINE ScaledMatrix from(int64_t i, int64_t j, int = 0) const {
    return {data, row, col, top + i, left + j, encoding};
  }

  TK_INLINE const char* at(int64_t i, int64_t j) const {
    return data + ((top + i) * row + (left + j) * col) * encoding.element_size();
  }

  TK_INLINE const float* scale(int64_t i, int64_t j) const {
    return encoding.scales + encoding.rows.at(top + i) + encoding.cols.at(left + j);
  }
};

using ScaledGemm = GemmOf<ScaledMatrix>;

// Its `dtype` is that of C. It is ragged in m, and has no batch.
struct ScaledProblem : GroupedProblem {
  Encoding of_a, of_b;

  TK_INLINE ScaledGemm gemm(int64_t g, Span span, int64_t, int element_size) const {
    auto matrix = [g](const Operand& o, Encoding e) TK_INLINE_LAMBDA {
      e.scales += g * e.group;
      const char* data = static_cast<const char*>(o.data) + g * o.group * e.element_size();
      return ScaledMatrix{data, o.row, o.col, 0, 0, e};
    };
    return ScaledGemm{matrix(a, of_a),    matrix(b, of_b), c.at(g, 0, element_size), m, n,
                      g == groups ? 0 : k}
        .tile(span.begin, 0, span.size(), n, element_size);
  }
};

}  // namespace torchkeel
