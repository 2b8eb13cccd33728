// How a block's kernel reads its operands: where they lie, or widened and scaled a part at a time.
#pragma once

#include "cpu/grouped/block.h"
#include "cpu/matrix_ops.h"

namespace torchkeel::cpu {

// It has stride 1 in the dimension in which its operand has.
template <class T>
struct View {
  const T* data;
  int64_t row, col;
};

// Gives the parts of an operand as elements of T.
template <class Isa, class T, class Input>
class Reader {
 public:
  TK_INLINE Reader(const Input& matrix, BlockScratch&) : m_(matrix) {}

  TK_INLINE View<T> part(int64_t i, int64_t j, int64_t, int64_t) const {
    return {static_cast<const T*>(m_.data) + i * m_.row + j * m_.col, m_.row, m_.col};
  }

  // A Prefetcher for a part, which may have no rows.
  template <class Fetcher>
  TK_INLINE Fetcher fetcher(int64_t i, int64_t j, int64_t rows, int64_t cols) const {
    if (rows <= 0) return {};
    const T* data = part(i, j, rows, cols).data;
    return m_.col == 1 ? Fetcher(data, m_.row, rows, cols) : Fetcher(data, m_.col, cols, rows);
  }

 private:
  const Input m_;
};

// A part lasts until either operand's next one is asked for.
template <class Isa, class T>
class Reader<Isa, T, ScaledMatrix> {
  using S = Simd<Isa, float>;

 public:
  TK_INLINE Reader(const ScaledMatrix& matrix, BlockScratch& scratch)
      : by_rows_(matrix.col == 1),
        lines_(by_rows_ ? matrix : matrix.transposed()),
        widened_(reinterpret_cast<T*>(static_cast<ScaledScratch&>(scratch).widened)) {}

  View<T> part(int64_t i, int64_t j, int64_t rows, int64_t cols) const {
    if (by_rows_) return widen(lines_.from(i, j), rows, cols);
    const View<T> view = widen(lines_.from(j, i), cols, rows);
    return {view.data, 1, view.row};
  }

  template <class Fetcher>
  TK_INLINE Fetcher fetcher(int64_t i, int64_t j, int64_t rows, int64_t cols) const {
    if (rows <= 0) return {};
    const int size = lines_.encoding.element_size();
    return by_rows_ ? Fetcher(lines_.at(i, j), lines_.row * size, rows, cols * size)
                    : Fetcher(lines_.at(j, i), lines_.row * size, cols, rows * size);
  }

 private:
  TK_INLINE View<T> widen(const ScaledMatrix& m, int64_t lines, int64_t count) const {
    // One line of the cache more, so that a column doesn't fall into a few of its sets.
    const int64_t stride = round_up(count + 64 / sizeof(T), 64 / sizeof(T));
    if (m.encoding.bytes != ByteType::kNone) {
      with_byte_type(m.encoding.bytes, [&](auto type) TK_INLINE_LAMBDA {
        for (int64_t i = 0; i < lines; ++i) {
          widen_line<decltype(type)>(widened_ + i * stride, m.from(i, 0), count);
        }
      });
    } else if (size_of(m.encoding.dtype) == sizeof(T)) {
      return {reinterpret_cast<const T*>(m.at(0, 0)), m.row, 1};
    } else {
      auto copy = [&](auto type) TK_INLINE_LAMBDA {
        const auto* from = reinterpret_cast<const decltype(type)*>(m.at(0, 0));
        MatrixOps<Isa, float>::template copy<true>(widened_, stride, from, m.row, lines, count);
      };
      m.encoding.dtype == DType::kFp16 ? copy(fp16{}) : copy(bf16{});
    }
    return {widened_, stride, 1};
  }

  template <class From>
  TK_INLINE static void widen_line(T* to, const ScaledMatrix& line, int64_t count) {
    const From* from = reinterpret_cast<const From*>(line.at(0, 0));
    auto run = [&](int64_t j, int64_t end, auto scale) TK_INLINE_LAMBDA {
      for (; j + S::kLanes <= end; j += S::kLanes) S::store(to + j, S::load(from + j) * scale(j));
      if (j < end) S::store(to + j, S::load(from + j, end - j) * scale(j), end - j);
    };
    const Encoding::Axis axis = line.encoding.cols;
    if (axis.stride == 1 && axis.shift == 0) {
      const float* scales = line.scale(0, 0);
      return run(0, count,
                 [&](int64_t j) TK_INLINE_LAMBDA { return S::load(scales + j, count - j); });
    }
    for (int64_t j = 0, end; j < count; j = end) {
      const int64_t next_block = (((line.left + j) >> axis.shift) + 1) << axis.shift;
      end = axis.stride == 0 ? count : lesser(next_block - line.left, count);
      run(j, end, [scale = *line.scale(0, j)](int64_t) TK_INLINE_LAMBDA { return scale; });
    }
  }

  const bool by_rows_;
  const ScaledMatrix lines_;  // whose rows have adjacent elements
  T* const widened_;
};

}  // namespace torchkeel::cpu
