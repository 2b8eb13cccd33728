// Adds new keys and values to a cache, with rotary embedding on those keys and on the queries.
#pragma once

#include "common/attention/problem.h"

namespace torchkeel {

struct AppendProblem {
  Heads k, v;       // [items, appended, kv_heads, head size], of the problem's dtype
  bool are_values;  // and not what an 8-bit cache stores, so that they are divided by its scales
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

  // Token `i` of a sequence, whose index is -1 if it has none. `row` is its place in q, k and v.
  struct Token {
    int index, i;
    Slot row;

    TK_INLINE char* in(const Heads& tensor, int head) const {
      return tensor.at(row.item, row.row, head);
    }
  };

  // The rows of one item that have a key to add or a query to rotate.
  TK_INLINE int rows(const AttentionProblem& p) const {
    return greater(p.appended, pairs > 0 ? p.q_rows : 0);
  }

  TK_INLINE int64_t tokens(const AttentionProblem& p) const {
    return int64_t{p.q_starts ? 1 : p.batch} * rows(p);
  }

  TK_INLINE Token token(const AttentionProblem& p, int64_t number) const {
    const Slot row{int(number / rows(p)), int(number % rows(p))};
    if (!p.q_starts) return {row.item, row.row, row};
    auto first = [&](int part) TK_INLINE_LAMBDA { return p.first_row(p.q_starts, p.q_rows, part); };
    const int part = last_up_to(row.row, p.parts(), first);
    return {part > p.batch ? -1 : part - 1, row.row - first(part), row};
  }

  // What a value is divided by on its way into an 8-bit cache.
  TK_INLINE float divisor(const Descale& descale, int index, int kv_head) const {
    return are_values ? descale.at(index, kv_head) : 1;
  }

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
