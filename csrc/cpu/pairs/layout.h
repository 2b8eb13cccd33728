// How operands are packed for the instructions that multiply bf16 terms in small groups.
//
// A tile is 32 terms of 16 lines: rows of A, or columns of B. In A, each row's terms lie side by
// side. In B, kGroup successive terms lie side by side for each column in turn, then the next
// kGroup. A panel is the tiles of 16 lines, one after another along the depth. Packing pads the
// depth with zeros to whole tiles, and the lines with values whose sums nobody reads.
#pragma once

#include "cpu/matrix_ops.h"

namespace torchkeel::cpu::pairs {
// Static linkage keeps this code, which only some CPUs can run, out of every other object file.
namespace {

constexpr int64_t kTileElements = 16 * 32;

// The elements in one panel of the given depth.
TK_INLINE int64_t panel_size(int64_t depth) { return ceil_div(depth, 32) * kTileElements; }

enum class Side { kA, kB };

// Two panels of an operand. Strides count elements, and default to those of packed ones.
struct Panels {
  const bf16* data;
  int64_t panel, row = 32, tile = kTileElements;
};

}  // namespace
}  // namespace torchkeel::cpu::pairs
