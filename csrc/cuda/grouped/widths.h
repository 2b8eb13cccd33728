// Whether the tiles of a grouped GEMM in 16 bits have 128 columns or 256.
#pragma once

#include "common/grouped/problem.h"
#include "cuda/context.h"

namespace torchkeel::cuda {

constexpr int kTileRows = 128;

// The most tiles that the problem can have, whatever its offsets are.
inline int64_t most_tiles(const GroupedProblem& p, int cols) {
  const int64_t down = p.ragged == GroupedProblem::Ragged::kM
                           ? lesser(p.m, p.m / kTileRows + p.parts())
                           : ceil_div(p.m, kTileRows) * p.groups;
  return down * ceil_div(p.n, cols) * p.batch;
}

// The wide tile does more for each byte that it loads. The narrow one wins where the wide one
// would be much padding, or would leave multiprocessors idle, or where weights merely stream.
inline bool gains_by_wide_tiles(const GroupedProblem& p, const Context& context) {
  const bool pads = round_up(p.n, 256) * 4 > round_up(p.n, 128) * 5;
  const bool few_tiles = most_tiles(p, 256) < context.multiprocessors;
  const bool streams = p.ragged == GroupedProblem::Ragged::kM && p.m < 64 * p.groups;
  return !pads && !few_tiles && !streams;
}

}  // namespace torchkeel::cuda
