// Writes a tile of a bias's gradient from shared memory, where it can also sum over queries or
// keys.
#pragma once

#include "common/attention/bias_tiling.h"
#include "gpu/convert.cuh"

namespace torchkeel::gpu {

// `sums` has a row for each key, and one column more than there are queries.
template <int kThreads, class Real, int kKeys, int kPitch>
__device__ __forceinline__ void write_bias_tile(const BiasGradient& g, const BiasTiling::Tile& at,
                                                const Real (&sums)[kKeys][kPitch]) {
  const int keys = at.keys.size(), queries = at.queries.size();
  const int down = g.keys == 1 ? kKeys : 1, across = g.queries == 1 ? kPitch - 1 : 1;
  static_assert(kThreads % kKeys == 0);
  const int key = threadIdx.x % kKeys;
  for (int query = threadIdx.x / kKeys; query < queries && key < keys; query += kThreads / kKeys) {
    const bool is_thin = down > 1 || across > 1;
    Real total = is_thin ? 0 : sums[key][query];
    for (int i = 0; is_thin && i < down; ++i) {
      Real line = 0;
      for (int j = 0; j < across; ++j) line += sums[key + i][query + j];
      total += line;
    }
    store_as(g.dtype, g.data,
             g.index(at.item, at.head, at.queries.begin + query, at.keys.begin + key), total);
  }
}

}  // namespace torchkeel::gpu
