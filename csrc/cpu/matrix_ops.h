// The pieces that vector GEMMs are made of: copies that convert and transpose, and the register
// tile. Strides count elements.
#pragma once

#include "cpu/simd.h"

namespace torchkeel::cpu {

// Walks a matrix by cache lines, so that a loop can fetch the next one while it computes. A step
// takes a line from each of kStreams bands of rows: memory serves several pages faster than one.
template <class Isa, int kStreams = 1>
class Prefetcher {
 public:
  Prefetcher() = default;

  template <class T>
  TK_INLINE Prefetcher(const T* data, int64_t stride, int64_t rows, int64_t cols)
      : row_(reinterpret_cast<const char*>(data)),
        stride_(stride * sizeof(T)),
        rows_(ceil_div(rows, kStreams)),
        band_(rows_ * stride_),
        bytes_(cols * sizeof(T)) {}

  TK_INLINE bool is_done() const { return rows_ <= 0; }

  TK_INLINE void step() {
    if (is_done()) return;
#pragma GCC unroll 8
    for (int i = 0; i < kStreams; ++i) __builtin_prefetch(row_ + at_ + i * band_, 0, 2);
    at_ += 64;
    if (at_ >= bytes_) at_ = 0, row_ += stride_, --rows_;
  }

  TK_INLINE void finish() {
    while (!is_done()) step();
  }

 private:
  const char* row_ = nullptr;
  int64_t stride_ = 0, rows_ = 0, band_ = 0, bytes_ = 0, at_ = 0;
};

template <class Isa, class Real>
struct MatrixOps {
  using S = Simd<Isa, Real>;
  using Vec = typename S::Vec;
  static constexpr int kLanes = S::kLanes;
  static constexpr int kTileRows = Isa::kTileRows;
  static constexpr int kTileCols = Isa::kTileVectors * kLanes;
  // Enough lines for each step that a single tile's worth of columns fetches the next rows of A.
  using Ahead = Prefetcher<Isa, Isa::kBytes == 64 ? 2 : 1>;

  // In both copies, kPad fills each written row with zeros up to a whole vector.
  template <bool kPad, class To, class From>
  static void copy(To* to, int64_t to_stride, const From* from, int64_t from_stride, int64_t rows,
                   int64_t cols) {
    for (int64_t i = 0; i < rows; ++i, to += to_stride, from += from_stride) {
      int64_t j = 0;
      for (; j + kLanes <= cols; j += kLanes) S::store(to + j, S::load(from + j));
      if (j < cols) S::store(to + j, S::load(from + j, cols - j), kPad ? kLanes : cols - j);
    }
  }

  // `rows` and `cols` are those of `from`.
  template <bool kPad, class To, class From>
  static void transpose(To* to, int64_t to_stride, const From* from, int64_t from_stride,
                        int64_t rows, int64_t cols) {
    for (int64_t i = 0; i < rows; i += kLanes) {
      for (int64_t j = 0; j < cols; j += kLanes) {
        To* out = to + j * to_stride + i;
        const From* in = from + i * from_stride + j;
        if (i + kLanes <= rows && j + kLanes <= cols) {
          transpose_square<kPad>(out, to_stride, in, from_stride, kLanes, kLanes);
        } else {
          transpose_square<kPad>(out, to_stride, in, from_stride, rows - i, cols - j);
        }
      }
    }
  }

  struct Operands {
    const Real* a;         // one value of it at a time is multiplied by a row of b
    int64_t a_row, a_col;  // one of them is 1
    const Real* b;         // rows of whole vectors
    int64_t b_row;
    Real* c;  // likewise
    int64_t c_row;
    int64_t depth;
    bool add;  // to what c holds
  };

  // c = a b, for at most kTileRows by kTileCols of c.
  TK_INLINE static void multiply(const Operands& o, int64_t rows, int64_t cols, Ahead& ahead) {
    constexpr auto kShapes = std::make_index_sequence<kTileRows * Isa::kTileVectors>{};
    choose_tile((ceil_div(cols, kLanes) - 1) * kTileRows + rows - 1, kShapes)(o, ahead);
  }

 private:
  template <bool kPad, class To, class From>
  TK_INLINE static void transpose_square(To* to, int64_t to_stride, const From* from,
                                         int64_t from_stride, int64_t rows, int64_t cols) {
    Vec square[kLanes];
#pragma GCC unroll 16
    for (int i = 0; i < kLanes; ++i) {
      square[i] = i < rows ? S::load(from + i * from_stride, cols) : Vec{};
    }
    S::transpose(square);
#pragma GCC unroll 16
    for (int j = 0; j < kLanes; ++j) {
      if (j < cols) S::store(to + j * to_stride, square[j], kPad ? kLanes : rows);
    }
  }

  template <size_t... kShape>
  TK_INLINE static auto choose_tile(int64_t shape, std::index_sequence<kShape...>) {
    static constexpr void (*kTiles[])(
        const Operands&, Ahead&) = {tile<kShape % kTileRows + 1, kShape / kTileRows + 1>...};
    return kTiles[shape];
  }

  template <int kRows, int kVectors>
  static void tile(const Operands& o, Ahead& ahead) {
    constexpr int kLinesAcross = ceil_div(kVectors * Isa::kBytes, 64);
    Vec sums[kRows][kVectors] = {};
    const Real* a = o.a;
    const Real* b = o.b;
    const int64_t a_row = o.a_row, a_col = o.a_col, b_row = o.b_row;
    auto step = [&]() TK_INLINE_LAMBDA {
      Vec row[kVectors];
#pragma GCC unroll 4
      for (int v = 0; v < kVectors; ++v) row[v] = S::load(b + v * kLanes);
#pragma GCC unroll 8
      for (int i = 0; i < kRows; ++i) {
        const Vec value = S::all(a[i * a_row]);
#pragma GCC unroll 4
        for (int v = 0; v < kVectors; ++v) sums[i][v] += value * row[v];
      }
      a += a_col, b += b_row;
    };
#pragma GCC unroll 32
    for (int line = 0; line < kRows * kLinesAcross; ++line) {
      __builtin_prefetch(
          o.c + line / kLinesAcross * o.c_row + line % kLinesAcross * 64 / sizeof(Real), 1);
    }
    int64_t left = o.depth;
    Ahead fetcher = ahead;
    if constexpr (Isa::kHasWholeTile && kRows == kTileRows && kVectors == Isa::kTileVectors) {
      const int64_t terms = left / kLanes * kLanes;
      for (int64_t i = 0; i < terms && !fetcher.is_done(); i += 4) fetcher.step();
      if (terms > 0) {
        Vec found[kRows][kVectors];  // in memory, where `sums` must not be
        S::whole_tile(found, a, a_row, a_col, b, b_row, terms);
#pragma GCC unroll 32
        for (int i = 0; i < kRows * kVectors; ++i) {
          sums[i / kVectors][i % kVectors] = found[i / kVectors][i % kVectors];
        }
      }
      a += terms * a_col, b += terms * b_row, left -= terms;
    } else if constexpr (Isa::kBytes == 64) {
      for (; left >= 4; left -= 4) {
        fetcher.step();
        step(), step(), step(), step();
      }
    } else {
      // With 16 registers the compiler spills a sum from unrolled steps, and each waits for it.
      for (; left >= 4 && !fetcher.is_done(); left -= 4) {
        fetcher.step();
#pragma GCC unroll 1
        for (int i = 0; i < 4; ++i) step();
      }
    }
    for (; left > 0; --left) step();
    ahead = fetcher;

    Real* const c = o.c;
    const int64_t c_row = o.c_row;
    const bool add = o.add;
#pragma GCC unroll 8
    for (int i = 0; i < kRows; ++i) {
#pragma GCC unroll 4
      for (int v = 0; v < kVectors; ++v) {
        Real* out = c + i * c_row + v * kLanes;
        S::store(out, add ? sums[i][v] + S::load(out) : sums[i][v]);
      }
    }
  }
};

}  // namespace torchkeel::cpu
