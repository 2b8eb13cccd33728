// Packs operands for the instructions that multiply bf16 terms in pairs: AMX's, and AVX-512's.
// A tile of cpu/pairs/layout.h is 16 vectors.
#pragma once

#include "cpu/pairs/layout.h"

namespace torchkeel::cpu::pairs {
namespace {

#if defined(__AMX_BF16__)
using UnitIsa = amx::Isa;
#else
using UnitIsa = avx512_bf16::Isa;
#endif
using S = Simd<UnitIsa, float>;
constexpr int kGroup = 2;

// The first `count` of 32 elements, with zeros after them.
TK_INLINE __mmask32 first_of_32(int64_t count) {
  return count >= 32 ? ~0u : count > 0 ? (1u << count) - 1 : 0;
}

TK_INLINE void write_tile(bf16* to, S::Vec (&tile)[16], bool transposed) {
  if (transposed) S::transpose(tile);
#pragma GCC unroll 16
  for (int r = 0; r < 16; ++r) _mm512_store_ps(to + r * 32, tile[r]);
}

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

TK_INLINE void put(bf16* to, const S::Vec (&rows)[kGroup]) {
  const __m512i interleave =
      _mm512_set_epi16(31, 15, 30, 14, 29, 13, 28, 12, 27, 11, 26, 10, 25, 9, 24, 8, 23, 7, 22, 6,
                       21, 5, 20, 4, 19, 3, 18, 2, 17, 1, 16, 0);
  const __m512i halves = (__m512i)_mm512_cvtne2ps_pbh(rows[1], rows[0]);
  _mm512_store_si512(to, _mm512_permutexvar_epi16(interleave, halves));
}

}  // namespace
}  // namespace torchkeel::cpu::pairs
