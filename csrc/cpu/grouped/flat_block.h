// A block whose A has few rows and whose B lies along n: an expert's weights, in decoding.
//
// Each element of B is used once or a few times, so packing would cost more than the products. A
// few of its rows at a time are read where they lie, across a block so wide that memory runs on.
#pragma once

#include "cpu/grouped/results.h"

namespace torchkeel::cpu {

template <class Isa, class T>
class FlatBlock {
  using Real = Accumulator<T>;
  using S = Simd<Isa, Real>;
  using Vec = typename S::Vec;
  // The sums of a step join those of its pass, and those the total, which keeps their error small.
  static constexpr int kLanes = S::kLanes, kStep = 8, kPass = kMaxDepth;

 public:
  static void run(const Gemm& g, BlockScratch& scratch) {
    constexpr void (*kTiles[])(const Step&) = {add<1>, add<2>, add<3>, add<4>};
    // One line of the cache more, so that the rows don't fall into a few of its sets.
    const int64_t width = round_up(g.n, 16) + 16, count = g.m * width;
    Real* const a = reinterpret_cast<Real*>(scratch.a);
    Real *const total = reinterpret_cast<Real*>(scratch.c), *const recent = total + count;
    static_assert(2 * kMostFlatRows * (kFlatCols + 16) * sizeof(Real) <= sizeof(scratch.c));
    for (int64_t first = 0; first < g.k; first += kPass) {
      const int64_t end = lesser(first + kPass, g.k);
      MatrixOps<Isa, Real>::template copy<true>(a, kStride, static_cast<const T*>(g.a.data) + first,
                                                g.a.row, g.m, end - first);
      Real* const sums = first == 0 ? total : recent;
      std::memset(sums, 0, count * sizeof(Real));
      for (int64_t k = first; k < end; k += kStep) {
        const T* const b = static_cast<const T*>(g.b.data) + k * g.b.row;
        for (int64_t i = 0; i < g.m; i += 4) {
          const bool fetches = i == 0 && k + 2 * kStep <= g.k;
          kTiles[lesser(4, g.m - i) - 1]({a + i * kStride + k - first, b, sums + i * width,
                                          lesser(kStep, end - k), g.n, g.b.row, width,
                                          fetches ? kStep * g.b.row : 0});
        }
      }
      for (int64_t i = 0; i < count && first > 0; i += kLanes) {
        S::store(total + i, S::load(total + i) + S::load(recent + i));
      }
    }
    store_sums<Isa, T>(g.c, 0, total, width, g.m, g.n);
  }

 private:
  static constexpr int kStride = kPass + 16;  // of A's widened rows

  struct Step {
    const Real* a;
    const T* b;
    Real* sums;
    int64_t terms, cols, b_row, sums_row;
    int64_t ahead;  // from an element of B to one that is fetched meanwhile
  };

  template <int kRows>
  static void add(const Step& given) {
    const Step s = given;
    int64_t j = 0;
    auto tile = [&](auto vectors, auto load) TK_INLINE_LAMBDA {
      constexpr int kVectors = decltype(vectors)::value;
      Vec found[kRows * kVectors] = {};
      const T* row = s.b + j;
      for (int64_t t = 0; t < s.terms; ++t, row += s.b_row) {
#pragma GCC unroll 4
        for (int v = 0; v < kVectors; ++v) {
          if (v * kLanes * sizeof(T) % 64 == 0) __builtin_prefetch(row + s.ahead + v * kLanes);
          const Vec part = load(row + v * kLanes);
#pragma GCC unroll 4
          for (int i = 0; i < kRows; ++i) found[i * kVectors + v] += part * s.a[i * kStride + t];
        }
      }
#pragma GCC unroll 16
      for (int i = 0; i < kRows * kVectors; ++i) {
        Real* const to = s.sums + i / kVectors * s.sums_row + j + i % kVectors * kLanes;
        S::store(to, S::load(to) + found[i]);
      }
      j += kVectors * kLanes;
    };
    constexpr int kWide = kRows <= 2 ? 4 : Isa::kTileVectors;
    while (j + kWide * kLanes <= s.cols) {
      tile(std::integral_constant<int, kWide>{},
           [](const T* from) TK_INLINE_LAMBDA { return S::load(from); });
    }
    while (j < s.cols) {
      tile(std::integral_constant<int, 1>{},
           [&](const T* from) TK_INLINE_LAMBDA { return S::load(from, s.cols - j); });
    }
  }
};

// Says whether the block was such a one.
template <class Isa, class T, class Input>
bool run_if_flat(const GemmOf<Input>& g, BlockScratch& scratch) {
  if constexpr (std::is_same_v<Input, Matrix>) {
    if (is_flat(g, kFlatRows<Isa>)) return FlatBlock<Isa, T>::run(g, scratch), true;
  }
  return false;
}

}  // namespace torchkeel::cpu
