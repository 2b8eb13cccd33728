// The Product of cpu/arch/pairs.h on AMX.
#pragma once

#include "cpu/arch/x86_64/pairs/packing.h"

namespace torchkeel::cpu::pairs {
namespace {

// Sets the tile registers up for its lifetime. torch's own kernels set them up otherwise.
class Scope {
 public:
  Scope() {
    struct alignas(64) {
      uint8_t palette = 1, start_row = 0, reserved[14] = {};
      uint16_t row_bytes[16] = {64, 64, 64, 64, 64, 64, 64, 64};
      uint8_t rows[16] = {16, 16, 16, 16, 16, 16, 16, 16};
    } config;
    // GCC's intrinsic tells the optimiser of only the first 8 bytes, and the rest go unwritten.
    asm volatile("ldtilecfg %0" ::"m"(config));
  }
  ~Scope() { _tile_release(); }
};

// GCC's tile loads and stores don't declare the memory that they touch, hence the empty statements.
class Product {
 public:
  TK_INLINE Product(const float* c, int64_t c_row, bool add, int64_t, int64_t) {
    asm volatile("" ::: "memory");
    const int64_t bytes = c_row * sizeof(float);
    if (add) {
      _tile_loadd(0, c, bytes);
      _tile_loadd(1, c + 16, bytes);
      _tile_loadd(2, c + 16 * c_row, bytes);
      _tile_loadd(3, c + 16 * c_row + 16, bytes);
    } else {
      _tile_zero(0);
      _tile_zero(1);
      _tile_zero(2);
      _tile_zero(3);
    }
  }

  template <bool kPassing, class Fetcher>
  TK_INLINE void add_terms(Panels a, Panels b, int64_t depth, Fetcher& ahead, int pace) {
    const int64_t a_bytes = a.row * sizeof(bf16), b_bytes = b.row * sizeof(bf16);
    Fetcher fetcher = ahead;
    for (int64_t k = 0; k < depth; k += 32, a.data += a.tile, b.data += b.tile) {
      if constexpr (kPassing) {
        _tile_stream_loadd(4, a.data, a_bytes);
      } else {
        _tile_loadd(4, a.data, a_bytes);
      }
      _tile_loadd(6, b.data, b_bytes);
      _tile_dpbf16ps(0, 4, 6);
      _tile_loadd(7, b.data + b.panel, b_bytes);
      _tile_dpbf16ps(1, 4, 7);
      if constexpr (kPassing) {
        _tile_stream_loadd(5, a.data + a.panel, a_bytes);
      } else {
        _tile_loadd(5, a.data + a.panel, a_bytes);
      }
      _tile_dpbf16ps(2, 5, 6);
      _tile_dpbf16ps(3, 5, 7);
      for (int i = 0; i < pace; ++i) fetcher.step();
    }
    ahead = fetcher;
  }

  TK_INLINE void finish(float* c, int64_t c_row) {
    const int64_t bytes = c_row * sizeof(float);
    _tile_stored(0, c, bytes);
    _tile_stored(1, c + 16, bytes);
    _tile_stored(2, c + 16 * c_row, bytes);
    _tile_stored(3, c + 16 * c_row + 16, bytes);
    asm volatile("" ::: "memory");
  }
};

}  // namespace
}  // namespace torchkeel::cpu::pairs
