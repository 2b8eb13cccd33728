// The engine of engine.h for bf16 on AMX. Streamed rows are the A operand of both products, packed
// once for each, and scores are rounded to bf16 as they become the B operand of the second.
#pragma once

#include "cpu/amx_ops.h"

namespace torchkeel::cpu {

template <>
class Engine<Amx, float> {
  using Io = Rows<Amx, float>;
  using Side = amx::Side;

 public:
  static constexpr int kWidth = 32, kStep = 192, kAlign = 32;
  using Panel = bf16*;
  struct Block {
    bf16 *plain, *transposed;
    int64_t panel;  // of `transposed`
  };
  using Scope = amx::Tiles;

  TK_INLINE Engine(Arena& arena, const AttentionProblem& p)
      : head_(p.head_size),
        padded_(round_up(head_, 32)),
        rows_(arena.take<bf16>(kStep * padded_)),
        weights_(arena.take<bf16>(kStep * kWidth)) {}

  TK_INLINE Panel take_panel(Arena& arena) const { return arena.take<bf16>(padded_ * kWidth); }

  TK_INLINE Block take_block(Arena& arena, int uses) const {
    auto take = [&](Uses use) { return uses & use ? arena.take<bf16>(kStep * padded_) : nullptr; };
    return {take(kMultiply), take(kAccumulate), 0};
  }

  TK_INLINE void load_panel(Panel to, const char* const* rows, int count) const {
    gather(rows, count);
    amx::pack<Side::kB>(to, rows_, padded_, 1, count, head_);
  }

  TK_INLINE void load_block(Block& to, const char* const* rows, int count) const {
    gather(rows, count);
    if (to.plain) amx::pack<Side::kA>(to.plain, rows_, padded_, 1, count, head_);
    if (to.transposed) amx::pack<Side::kA>(to.transposed, rows_, 1, padded_, head_, count);
    to.panel = amx::panel_size(count);
  }

  TK_INLINE void multiply(float* scores, Block block, int first, int count, Panel panel,
                          int) const {
    Prefetcher<Amx> nothing;
    const int64_t size = amx::panel_size(head_);
    for (int i = 0; i < count; i += 32) {
      amx::multiply(scores + i * kWidth, kWidth, block.plain + (first + i) / 16 * size, size, panel,
                    size, head_, false, nothing);
    }
  }

  TK_INLINE void accumulate(float* sums, Block block, int first, int count, const float* scores,
                            int) const {
    const int64_t size = amx::panel_size(count);
    // Two rows of 16 lanes become one row of a tile, with each lane's two values side by side.
    const __m512i interleave =
        _mm512_set_epi16(31, 15, 30, 14, 29, 13, 28, 12, 27, 11, 26, 10, 25, 9, 24, 8, 23, 7, 22, 6,
                         21, 5, 20, 4, 19, 3, 18, 2, 17, 1, 16, 0);
    for (int i = 0; i < round_up(count, 32); i += 2) {
      for (int half = 0; half < 2; ++half) {
        const float* from = scores + i * kWidth + 16 * half;
        const __m512 even = i < count ? _mm512_load_ps(from) : __m512{};
        const __m512 odd = i + 1 < count ? _mm512_load_ps(from + kWidth) : __m512{};
        _mm512_store_si512(
            weights_ + half * size + 16 * i,
            _mm512_permutexvar_epi16(interleave, (__m512i)_mm512_cvtne2ps_pbh(odd, even)));
      }
    }
    Prefetcher<Amx> nothing;
    for (int d = 0; d < head_; d += 32) {
      amx::multiply(sums + d * kWidth, kWidth, block.transposed + d / 16 * block.panel + 16 * first,
                    block.panel, weights_, size, count, true, nothing);
    }
  }

 private:
  TK_INLINE void gather(const char* const* rows, int count) const {
    Io::each(rows, count, head_ * sizeof(bf16), [&](int i, const char* row) {
      for (int d = 0; d < head_; d += 32) {
        _mm512_store_ps(rows_ + i * padded_ + d,
                        amx::load_row(reinterpret_cast<const bf16*>(row) + d, head_ - d));
      }
    });
  }

  const int head_, padded_;
  bf16* const rows_;
  bf16* const weights_;
};

}  // namespace torchkeel::cpu
