// From an attention problem to the arguments of CK's pipelines, for one block. Plain code.
//
// A block's queries and keys are numbered from 0, and CK knows nothing of batches, heads, caches or
// splits. All of that is in the lists of rows and in the mask.
#pragma once

#include "common/attention/tiling.h"
#include "rocm/rows.h"

namespace torchkeel::rocm {

// CK has no form of our dropout, and no derivative of a softcap. It walks the keys by itself.
inline constexpr Features kCkFeatures = feature::kOddPages | feature::kExpanded;

inline bool suits_ck(const AttentionProblem& p) { return serves(kCkFeatures, features_of(p, p.q)); }

// Rows in which `fold` heads lie side by side, as in Tiling.
struct FoldedRows {
  int rows, cols;
  char* first;
  int64_t position_step, head_step;
  unsigned skipped, fold;

  TK_INLINE char* at(int row) const {
    const unsigned index = skipped + row;
    return first + index / fold * position_step + index % fold * head_step;
  }
};

// Keys or values in pages. A cache without pages counts as having one long page for each item.
struct PagedRows {
  int rows, cols;
  Heads tensor;  // at the block's head
  unsigned skipped, page_size;
  int fixed_page;  // -1 if the table says
  int last_page;
  // An int64 is read by its lower half, so that there is no branch between loads.
  const char* table;
  int64_t table_step;

  TK_INLINE char* at(int row) const {
    const unsigned index = skipped + row;
    const int listed = *reinterpret_cast<const int32_t*>(table + index / page_size * table_step);
    const int page = fixed_page >= 0 ? fixed_page : clamped(listed, 0, last_page);
    return tensor.at(page, index % page_size, 0);
  }
};

// Which of a block's queries see which of its keys.
struct TileMask {
  Band band;
  unsigned skipped, fold;  // as in FoldedRows
  int first_key, keys;

  TK_INLINE int begin(int row) const { return band.first((skipped + row) / fold) - first_key; }
  TK_INLINE int end(int row) const {
    return lesser(band.end((skipped + row) / fold) - first_key, keys);
  }

  // With no branch, a thread works out the bounds of a row once for all its columns.
  TK_INLINE bool hides(int row, int col) const {
    const int from = begin(row), to = end(row);
    return (col < from) | (col >= to);
  }

  TK_INLINE bool hides_any(int row, int col, int rows, int cols) const {
    return col < begin(row + rows - 1) || col + cols > end(row);
  }
};

// `count` rows of one head, from `position` on.
TK_INLINE EvenRows rows_of(const AttentionProblem& p, const Heads& tensor, const Extent& extent,
                           int position, int count, int head) {
  return {count, p.head_size, row_at(tensor, extent, position, head), tensor.row};
}

// A block of the forward pass, whose rows fold all the heads of a group.
struct ForwardArguments {
  const AttentionProblem& p;
  Work w;

  TK_INLINE FoldedRows like_q(const Heads& tensor) const {
    return folded(p.head_size, row_at(tensor, w.s.q, 0, w.head * p.group()), tensor.row,
                  tensor.head);
  }

  // `cols` floats of an array that is laid out as Partials are, with `bytes` for each query.
  TK_INLINE FoldedRows like_lse(void* array, int cols, int64_t bytes) const {
    const int64_t first = w.split * p.lse_count() + p.lse_index(w.s, 0, w.head * p.group());
    return folded(cols, static_cast<char*>(array) + first * bytes, bytes, p.q_rows * bytes);
  }

  template <Family kFamily>
  TK_INLINE auto like_k(const Heads& tensor) const {
    if constexpr (kFamily == Family::kForward) {
      return rows_of(p, tensor, w.s.k, w.begin, w.end - w.begin, w.head);
    } else {
      PagedRows list{w.end - w.begin, p.head_size, tensor, unsigned(w.s.k.begin + w.begin)};
      list.tensor.data += w.head * tensor.head;
      if (kFamily == Family::kPrefill || p.pages) {
        list.page_size = p.page_size, list.fixed_page = -1, list.last_page = p.page_count - 1;
        list.table = static_cast<const char*>(p.pages.from(w.s.k.item * p.pages_row).data);
        list.table_step = p.pages.stride * (p.pages.wide ? 8 : 4);
      } else {
        list.page_size = kMostRows, list.fixed_page = w.s.k.item;
        list.table = p.q.data;  // read, and not used
      }
      return list;
    }
  }

  TK_INLINE TileMask mask() const {
    return {w.band, unsigned(w.row), unsigned(p.group()), w.begin, w.end - w.begin};
  }

 private:
  TK_INLINE FoldedRows folded(int cols, char* first, int64_t position, int64_t head) const {
    return {w.rows, cols, first, position, head, unsigned(w.row), unsigned(p.group())};
  }
};

// Floats shaped like a gradient, `count` times over. The gradient is their sum.
struct Shares {
  Heads first;
  int64_t step;
  int count;

  TK_INLINE Heads share(int index) const {
    return {first.data + index * step, first.item, first.row, first.head};
  }
};

// Backward takes one pass, in which a block owns one query head and every `splits`th tile of one
// sequence's keys. It adds to a share of q's gradient that no other block touches, and writes its
// head's share of the other two. So the order of every sum is fixed.
struct BackwardPlan {
  int splits;
  Shares q, k, v;  // k and v have no memory where a group has one head, and need none

  // Enough splits to fill the GPU, as long as their shares stay within kMostBytes.
  BackwardPlan(const AttentionProblem& p, int keys_each, int multiprocessors) {
    constexpr int64_t kMostBytes = 512 << 20;
    const int64_t head = p.head_size * sizeof(float), row = p.heads * head;
    const int64_t items = p.q_starts ? 1 : p.batch, q_bytes = items * p.q_rows * row;
    // Of sequences that lie end to end, some may be far longer than the mean.
    const int64_t keys = p.q_starts ? lesser(int64_t{4} * p.k_rows / p.batch, p.k_rows) : p.k_rows;
    const int64_t wanted = ceil_div(4 * multiprocessors, items * p.heads);
    splits = greater(lesser(lesser(wanted, ceil_div(keys, keys_each)), kMostBytes / q_bytes), 1);
    q = {{nullptr, p.q_rows * row, row, head}, q_bytes, splits};
    k = v = {{nullptr, p.k_rows * row, row, p.group() * head}, head, p.group()};
  }

  int64_t blocks(const AttentionProblem& p) const { return int64_t{p.parts()} * p.heads * splits; }
};

// One tile of keys in the backward pass. Queries keep their numbers in the sequence.
struct BackwardArguments {
  const AttentionProblem& p;
  Sequence s;
  int head, first_key, keys;

  TK_INLINE int query_begin() const { return p.queries_seen(s).first(first_key); }
  TK_INLINE int query_end() const { return p.queries_seen(s).end(first_key + keys - 1); }

  TK_INLINE EvenRows like_q(const Heads& tensor) const {
    return rows_of(p, tensor, s.q, 0, query_end(), head);
  }

  TK_INLINE EvenRows like_k(const Heads& tensor) const {
    return rows_of(p, tensor, s.k, first_key, keys, head / p.group());
  }

  // One float for each query, `step` bytes apart in an array laid out as the log-sum-exp is.
  TK_INLINE EvenRows like_lse(const void* array, int step) const {
    char* first = static_cast<char*>(const_cast<void*>(array));
    return {query_end(), 1, first + p.lse_index(s, 0, head) * step, step};
  }

  TK_INLINE TileMask mask() const { return {p.keys_seen(s), 0, 1, first_key, keys}; }
};

}  // namespace torchkeel::rocm
