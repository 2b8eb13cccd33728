// Packs operands for BFMMLA, whose operands are each four terms of two lines.
#pragma once

#include "cpu/pairs/layout.h"

namespace torchkeel::cpu::pairs {
namespace {

using S = Simd<neon_bf16::Isa, float>;
using Eight = uint16x8_t;
constexpr int kGroup = 4;

// The first `count` of 8 elements, with zeros after them. Touches no memory past them.
TK_INLINE Eight load_eight(const bf16* from, int64_t count) {
  Eight raw = {};
  if (count >= 8) {
    std::memcpy(&raw, from, sizeof(raw));
  } else {
    uint16_t padded[8] = {};
    if (count > 0) std::memcpy(padded, from, count * sizeof(bf16));
    raw = vld1q_u16(padded);
  }
  return raw;
}

TK_INLINE void store_eight(bf16* to, Eight raw) { std::memcpy(to, &raw, sizeof(raw)); }

// The lower halves of two vectors, and the upper ones.
template <class V>
TK_INLINE V lower(V a, V b) {
  return (V)vzip1q_u64((uint64x2_t)a, (uint64x2_t)b);
}
template <class V>
TK_INLINE V upper(V a, V b) {
  return (V)vzip2q_u64((uint64x2_t)a, (uint64x2_t)b);
}

// Interleaving the first half of the rows with the second, three times over, transposes them.
TK_INLINE void transpose(Eight (&rows)[8]) {
#pragma GCC unroll 3
  for (int round = 0; round < 3; ++round) {
    Eight next[8];
#pragma GCC unroll 4
    for (int i = 0; i < 4; ++i) {
      next[2 * i] = vzip1q_u16(rows[i], rows[i + 4]);
      next[2 * i + 1] = vzip2q_u16(rows[i], rows[i + 4]);
    }
#pragma GCC unroll 8
    for (int i = 0; i < 8; ++i) rows[i] = next[i];
  }
}

// Writes 8 terms from `k` on, of each of 8 lines from `line` on.
template <Side kSide>
TK_INLINE void write_square(bf16* to, int64_t panel, int64_t line, int64_t k,
                            const Eight (&lines)[8]) {
  to += line / 16 * panel + k / 32 * kTileElements;
  to += kSide == Side::kA ? line % 16 * 32 + k % 32 : k % 32 * 16 + line % 16 * kGroup;
#pragma GCC unroll 4
  for (int i = 0; i < 8; i += 2) {
    if constexpr (kSide == Side::kA) {
      store_eight(to + i * 32, lines[i]);
      store_eight(to + (i + 1) * 32, lines[i + 1]);
    } else {
      store_eight(to + i * kGroup, lower(lines[i], lines[i + 1]));
      store_eight(to + (16 + i) * kGroup, upper(lines[i], lines[i + 1]));
    }
  }
}

template <Side kSide, class At>
void pack_lines(bf16* to, At line_at, int64_t lines, int64_t depth) {
  for (int64_t line = 0; line < round_up(lines, 32); line += 8) {
    const bf16* from[8];
    for (int r = 0; r < 8; ++r) from[r] = line_at(lesser(line + r, lines - 1));
    for (int64_t k = 0; k < round_up(depth, 32); k += 8) {
      Eight square[8];
#pragma GCC unroll 8
      for (int r = 0; r < 8; ++r) square[r] = load_eight(from[r] + k, depth - k);
      write_square<kSide>(to, panel_size(depth), line, k, square);
    }
  }
}

template <Side kSide, class At>
void pack_terms(bf16* to, At term_at, int64_t lines, int64_t depth) {
  for (int64_t k = 0; k < round_up(depth, 32); k += 8) {
    const bf16* from[8];
    for (int r = 0; r < 8; ++r) from[r] = term_at(lesser(k + r, depth - 1));
    for (int64_t line = 0; line < round_up(lines, 32); line += 8) {
      Eight square[8];
#pragma GCC unroll 8
      for (int r = 0; r < 8; ++r) {
        square[r] = load_eight(from[r] + line, k + r < depth ? lines - line : 0);
      }
      transpose(square);
      write_square<kSide>(to, panel_size(depth), line, k, square);
    }
  }
}

TK_INLINE void put(bf16* to, const S::Vec (&rows)[kGroup]) {
  auto both = [&](int r) TK_INLINE_LAMBDA {
    return vreinterpretq_u16_bf16(vcvtq_high_bf16_f32(vcvtq_low_bf16_f32(rows[r]), rows[r + 2]));
  };
  const Eight even = both(0), odd = both(1);
  const auto first = (uint32x4_t)vzip1q_u16(even, odd), second = (uint32x4_t)vzip2q_u16(even, odd);
  store_eight(to, (Eight)vzip1q_u32(first, second));
  store_eight(to + 8, (Eight)vzip2q_u32(first, second));
}

}  // namespace
}  // namespace torchkeel::cpu::pairs
