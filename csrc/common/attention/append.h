// Adds new keys and values to a cache, with rotary embedding on those keys and on the queries.
#pragma once

#include "common/attention/problem.h"

namespace torchkeel {

struct AppendProblem {
  Heads k, v;  // [batch, appended, kv_heads, head size]
  // The strides of the caches' last dimension, in elements.
  int64_t k_cache_step, v_cache_step;

  // Contiguous [positions, pairs]. There is no rotation, and no `rotated_q`, where `pairs` is 0.
  const char* cos;
  const char* sin;
  DType angle_dtype;
  int positions, pairs;
  bool interleaved;
  // Without a mask, the order of the queries means nothing, and all stand at the first new token.
  bool queries_advance;
  Heads rotated_q;

  // Element d < 2 * pairs becomes x[d] * cos[pair] + sign * x[partner] * sin[pair].
  struct Rotation {
    int pair, partner, sign;
  };

  TK_INLINE Rotation rotation(int d) const {
    if (interleaved) return {d / 2, d ^ 1, d % 2 ? 1 : -1};
    return d < pairs ? Rotation{d, d + pairs, -1} : Rotation{d - pairs, d - pairs, 1};
  }

  // Where the angles of new token `i` of a sequence start in `cos` and `sin`, in bytes.
  TK_INLINE int64_t angles(const AttentionProblem& p, int index, int i) const {
    const int64_t position = clamped(p.cache_ends[index], 0, positions) + i;
    return lesser(position, positions - 1) * pairs * size_of(angle_dtype);
  }

  TK_INLINE int64_t query_angles(const AttentionProblem& p, int index, int i) const {
    return angles(p, index, queries_advance ? i : 0);
  }

  // Whether new token `i` lies past the last row of the angles.
  TK_INLINE bool lacks_angles(const AttentionProblem& p, int index, int i) const {
    return pairs > 0 && p.cache_ends[index] >= positions - i;
  }

  // Where new token `i` goes. Its item is -1 if the sequence is idle, or if an index is out of
  // range: a clamped write would overwrite another token.
  TK_INLINE static Slot destination(const AttentionProblem& p, int index, int i) {
    const int64_t end = p.cache_ends[index], item = p.item_of(index);
    if (end < 0 || end >= p.k_rows - i || item < 0 || item >= p.k_items) return {-1, 0};
    const int row = end + i;
    if (!p.pages) return {int(item), row};
    if (end == 0 && p.page_of(item, 0) == -1) return {-1, 0};
    const int64_t page = p.page_of(item, row);
    return {page < 0 || page >= p.page_count ? -1 : int(page), row % p.page_size};
  }
};

}  // namespace torchkeel
