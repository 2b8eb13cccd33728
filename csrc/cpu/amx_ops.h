// The pieces that bf16 GEMMs on AMX are made of: packing into tile order, and a 32 by 32 product.
//
// A tile is 16 rows of 64 bytes. For A, a row is 32 terms of one row of A. For B, a row is two
// successive terms for each of 16 columns. A panel is the tiles of 16 rows of A, or 16 columns of
// B, one after another along the depth. Packing pads with zeros to whole tiles.
#pragma once

#include "cpu/matrix_ops.h"

namespace torchkeel::cpu::amx {
// Static linkage keeps this code, which only some CPUs can run, out of every other object file.
namespace {

using S = Simd<Amx, float>;
constexpr int64_t kTileElements = 16 * 32;

// The elements in one panel of the given depth.
TK_INLINE int64_t panel_size(int64_t depth) { return ceil_div(depth, 32) * kTileElements; }

// Sets the tile registers up for its lifetime. torch's own kernels set them up otherwise.
class Tiles {
 public:
  Tiles() {
    struct alignas(64) {
      uint8_t palette = 1, start_row = 0, reserved[14] = {};
      uint16_t row_bytes[16] = {64, 64, 64, 64, 64, 64, 64, 64};
      uint8_t rows[16] = {16, 16, 16, 16, 16, 16, 16, 16};
    } config;
    // GCC's intrinsic tells the optimiser of only the first 8 bytes, and the rest go unwritten.
    asm volatile("ldtilecfg %0" ::"m"(config));
  }
  ~Tiles() { _tile_release(); }
};

TK_INLINE S::Vec load_row(const bf16* from, int64_t count) {
  if (count >= 32) return (S::Vec)_mm512_loadu_si512(from);
  return (S::Vec)_mm512_maskz_loadu_epi16(count > 0 ? (1u << count) - 1 : 0, from);
}

// For 16 adjacent lines, terms `k` and `k + 1` side by side.
TK_INLINE S::Vec load_pairs(const bf16* from, int64_t stride, int64_t k, int64_t depth,
                            int64_t lines) {
  const __mmask16 mask = lines >= 16 ? 0xffff : lines > 0 ? (1u << lines) - 1 : 0;
  auto term = [&](int64_t at) {
    const __m256i raw = _mm256_maskz_loadu_epi16(at < depth ? mask : 0, from + at * stride);
    return (S::Bits)_mm512_cvtepu16_epi32(raw);
  };
  return (S::Vec)(term(k) | term(k + 1) << 16);
}

enum class Side { kA, kB };

// Packs `lines` rows of A, or columns of B, into an even number of panels. One of `line_stride`
// and `term_stride` is 1.
template <Side kSide>
void pack(bf16* to, const bf16* from, int64_t line_stride, int64_t term_stride, int64_t lines,
          int64_t depth) {
  const int64_t panel = panel_size(depth), padded = round_up(lines, 32);
  auto write = [&](S::Vec(&tile)[16], bool transposed, int64_t line, int64_t k) TK_INLINE_LAMBDA {
    if (transposed) S::transpose(tile);
    float* out = reinterpret_cast<float*>(to + line / 16 * panel + k * 16);
#pragma GCC unroll 16
    for (int r = 0; r < 16; ++r) S::store(out + r * 16, tile[r]);
  };
  S::Vec tile[16];
  if (term_stride == 1) {
    for (int64_t line = 0; line < padded; line += 16) {
      for (int64_t k = 0; k < depth; k += 32) {
#pragma GCC unroll 16
        for (int r = 0; r < 16; ++r) {
          tile[r] = load_row(from + (line + r) * line_stride + k, line + r < lines ? depth - k : 0);
        }
        write(tile, kSide == Side::kB, line, k);
      }
    }
    return;
  }
  for (int64_t k = 0; k < depth; k += 32) {
    for (int64_t line = 0; line < padded; line += 16) {
#pragma GCC unroll 16
      for (int r = 0; r < 16; ++r) {
        tile[r] = load_pairs(from + line, term_stride, k + 2 * r, depth, lines - line);
      }
      write(tile, kSide == Side::kA, line, k);
    }
  }
}

// 32 by 32 of c = a b (or c += a b), over `depth` terms of two panels of each operand. An operand's
// panels lie `a_panel` or `b_panel` elements apart.
TK_INLINE void multiply(float* c, int64_t c_row, const bf16* a, int64_t a_panel, const bf16* b,
                        int64_t b_panel, int64_t depth, bool add, Prefetcher<Amx>& ahead,
                        int prefetches = 0) {
  // GCC's tile loads don't declare the memory that they read.
  asm volatile("" ::: "memory");
  const int64_t bytes = c_row * sizeof(float);
  float* const lower = c + 16 * c_row;
  if (add) {
    _tile_loadd(0, c, bytes);
    _tile_loadd(1, c + 16, bytes);
    _tile_loadd(2, lower, bytes);
    _tile_loadd(3, lower + 16, bytes);
  } else {
    _tile_zero(0);
    _tile_zero(1);
    _tile_zero(2);
    _tile_zero(3);
  }
  for (int64_t k = 0; k < depth; k += 32, a += kTileElements, b += kTileElements) {
    _tile_loadd(4, a, 64);
    _tile_loadd(6, b, 64);
    _tile_dpbf16ps(0, 4, 6);
    _tile_loadd(7, b + b_panel, 64);
    _tile_dpbf16ps(1, 4, 7);
    _tile_loadd(5, a + a_panel, 64);
    _tile_dpbf16ps(2, 5, 6);
    _tile_dpbf16ps(3, 5, 7);
    for (int i = 0; i < prefetches; ++i) ahead.step();
  }
  _tile_stored(0, c, bytes);
  _tile_stored(1, c + 16, bytes);
  _tile_stored(2, lower, bytes);
  _tile_stored(3, lower + 16, bytes);
  asm volatile("" ::: "memory");
}

}  // namespace
}  // namespace torchkeel::cpu::amx
