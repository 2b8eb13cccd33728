// The unit of work of grouped GEMM on the CPU: one block of one product, on one thread.
#pragma once

#include <cstddef>
#include <type_traits>

#include "common/grouped/scaled.h"
#include "cpu/isa.h"

namespace torchkeel::cpu {

// A block has at most kBlockRows by kBlockCols of C, and any depth above 0. Its B is packed once
// and stays in L2, while its A streams past. C has stride 1 in either dimension.
inline constexpr int64_t kBlockRows = 576, kBlockCols = 128;

// A flat block packs nothing, and may be wider. Past 4 rows, only wide vectors keep up with memory.
inline constexpr int64_t kMostFlatRows = 16, kFlatCols = 1024;

template <class Isa>
inline constexpr int kFlatRows = Isa::kHasPairs || Isa::kBytes < 32 ? 4 : kMostFlatRows;

// A B of few terms lies in the cache, where packing costs less.
template <class Input>
TK_INLINE bool is_flat(const GemmOf<Input>& g, int most_rows) {
  return std::is_same_v<Input, Matrix> && g.a.col == 1 && g.b.col == 1 &&
         g.m <= (g.k < 256 ? lesser(most_rows, 8) : most_rows);
}

// A pass packs Isa::kPackedBytes of B, but no deeper than kMaxDepth, and takes A in strips of
// kStripRows.
inline constexpr int64_t kMostPackedBytes = 512 << 10;
inline constexpr int64_t kMaxDepth = 1024, kStripRows = 48;

struct BlockScratch {
  alignas(64) char b[kMostPackedBytes];
  alignas(64) char a[kStripRows * (kMaxDepth + 16) * sizeof(double)];
  alignas(64) char c[kBlockRows * kBlockCols * sizeof(double)];
};

// What a block with a ScaledMatrix must be given.
struct ScaledScratch : BlockScratch {
  alignas(64) char widened[kMostPackedBytes];
};

// T is the type of C, and of the operands unless they are scaled.
template <class Isa, class T, class Input>
void vector_block(const GemmOf<Input>& block, BlockScratch& scratch);

// Defined by the architectures that have pairs.
template <class Isa, class T, class Input>
void pair_block(const GemmOf<Input>& block, BlockScratch& scratch);

// The depth of each pass over a block: equal shares, so that no pass is a short one.
TK_INLINE int64_t pass_depth(int64_t k, int64_t packed_row_bytes, int64_t packed_bytes) {
  const int64_t most = lesser(kMaxDepth, packed_bytes / packed_row_bytes / 32 * 32);
  return k <= most ? k : round_up(ceil_div(k, ceil_div(k, most)), 32);
}

}  // namespace torchkeel::cpu
