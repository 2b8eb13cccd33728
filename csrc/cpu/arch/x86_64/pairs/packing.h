// Packs operands for the instructions that multiply bf16 terms in pairs: AMX's, and AVX-512's.
//
// A tile is 16 rows of 64 bytes. For A, a row is 32 terms of one row of A. For B, a row is two
// successive terms for each of 16 columns. A panel is the tiles of 16 rows of A, or 16 columns of
// B, one after another along the depth. Packing pads the depth with zeros to whole tiles, and the
// lines with values whose sums nobody reads.
#pragma once

#include "cpu/matrix_ops.h"

namespace torchkeel::cpu::pairs {
// Static linkage keeps this code, which only some CPUs can run, out of every other object file.
namespace {

#if defined(__AMX_BF16__)
using UnitIsa = amx::Isa;
#else
using UnitIsa = avx512_bf16::Isa;
#endif
using S = Simd<UnitIsa, float>;
constexpr int64_t kTileElements = 16 * 32;

// The elements in one panel of the given depth.
TK_INLINE int64_t panel_size(int64_t depth) { return ceil_div(depth, 32) * kTileElements; }

// The first `count` of 32 elements, with zeros after them.
TK_INLINE __mmask32 first_of_32(int64_t count) {
  return count >= 32 ? ~0u : count > 0 ? (1u << count) - 1 : 0;
}

enum class Side { kA, kB };

TK_INLINE void write_tile(bf16* to, S::Vec (&tile)[16], bool transposed) {
  if (transposed) S::transpose(tile);
#pragma GCC unroll 16
  for (int r = 0; r < 16; ++r) _mm512_store_ps(to + r * 32, tile[r]);
}

// Packs `lines` rows of A, or columns of B, into an even number of panels. The terms of line i lie
// side by side at `line_at(i)`.
template <Side kSide, class At>
void pack_lines(bf16* to, At line_at, int64_t lines, int64_t depth) {
  for (int64_t line = 0; line < round_up(lines, 32); line += 16) {
    const bf16* from[16];
    for (int r = 0; r < 16; ++r) from[r] = line_at(lesser(line + r, lines - 1));
    for (int64_t k = 0; k < depth; k += 32, to += kTileElements) {
      const __mmask32 terms = first_of_32(depth - k);
      S::Vec tile[16];
#pragma GCC unroll 16
      for (int r = 0; r < 16; ++r) tile[r] = (S::Vec)_mm512_maskz_loadu_epi16(terms, from[r] + k);
      write_tile(to, tile, kSide == Side::kB);
    }
  }
}

// The same, where term k of all lines lies side by side at `term_at(k)`.
template <Side kSide, class At>
void pack_terms(bf16* to, At term_at, int64_t lines, int64_t depth) {
  const int64_t panel = panel_size(depth);
  for (int64_t k = 0; k < depth; k += 32, to += kTileElements) {
    const bf16* from[32];
    for (int r = 0; r < 32; ++r) from[r] = term_at(lesser(k + r, depth - 1));
    for (int64_t line = 0; line < round_up(lines, 32); line += 16) {
      const __mmask16 present = first_of_32(lines - line);
      S::Vec tile[16];
      auto load = [&](int64_t terms) TK_INLINE_LAMBDA {
        auto term = [&](int r) TK_INLINE_LAMBDA {
          const __m256i raw = _mm256_maskz_loadu_epi16(r < terms ? present : 0, from[r] + line);
          return (S::Bits)_mm512_cvtepu16_epi32(raw);
        };
#pragma GCC unroll 16
        for (int r = 0; r < 16; ++r) tile[r] = (S::Vec)(term(2 * r) | term(2 * r + 1) << 16);
      };
      depth - k >= 32 ? load(32) : load(depth - k);
      write_tile(to + line / 16 * panel, tile, kSide == Side::kA);
    }
  }
}

// Either of them, for a matrix. One of `line_stride` and `term_stride` is 1.
template <Side kSide>
void pack(bf16* to, const bf16* from, int64_t line_stride, int64_t term_stride, int64_t lines,
          int64_t depth) {
  if (term_stride == 1) {
    pack_lines<kSide>(to, [=](int64_t i) { return from + i * line_stride; }, lines, depth);
  } else {
    pack_terms<kSide>(to, [=](int64_t k) { return from + k * term_stride; }, lines, depth);
  }
}

// Two panels of an operand. Strides count elements, and default to those of packed ones.
struct Panels {
  const bf16* data;
  int64_t panel, row = 32, tile = kTileElements;
};

}  // namespace
}  // namespace torchkeel::cpu::pairs
