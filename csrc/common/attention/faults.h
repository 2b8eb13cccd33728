// Which indices a call needs, and which of those are out of range. On the CPU such an index raises.
// On a GPU that would cost a host sync, so the results that it touches become NaN.
#pragma once

#include "common/attention/problem.h"

namespace torchkeel {

// The rows of its cache that a sequence's queries see, or that its new tokens go to. What lies
// outside them, and any entry of a table that leads there, may hold anything.
TK_INLINE Span rows_in_use(const AttentionProblem& p, const Sequence& s) {
  const int end = s.k.begin + s.k.length;
  const int first_seen = s.q.length > 0 ? s.k.begin + p.keys_seen(s).first(0) : end;
  return {clamped(end - p.added(s.q.length), 0, first_seen), end};
}

TK_INLINE bool has_bad_end(const AttentionProblem& p, int index, int added) {
  return p.cache_ends && (p.cache_ends[index] < 0 || p.cache_ends[index] > p.most_end - added);
}

// Whether the sequence's length, padding or row of the cache is out of range.
TK_INLINE bool has_bad_bounds(const AttentionProblem& p, const Sequence& s) {
  if (p.k_starts) return uint64_t(p.k_starts[s.index + 1]) - p.k_starts[s.index] > p.k_rows + 0u;
  if (p.q_starts && s.q.length == 0) return false;
  const int added = p.added(s.q.length);
  if (has_bad_end(p, s.index, added)) return true;
  const int64_t end = p.cache_ends ? p.cache_ends[s.index] + added : p.k_rows;
  if (p.cache_begins && (p.cache_begins[s.index] < 0 || p.cache_begins[s.index] > end)) return true;
  return p.item_of(s.index) != s.k.item && rows_in_use(p, s).size() > 0;
}

// Whether `seqused_q` or `seqused_k` is out of range, or the sequence outruns the mask or the bias.
TK_INLINE bool has_bad_length(const AttentionProblem& p, int part) {
  const Sequence all = p.stored(part), s = p.sequence(part);
  return (p.q_used ? p.q_used[s.index] : all.q.length) != s.q.length ||
         (p.k_used ? p.k_used[s.index] : all.k.length) != s.k.length;
}

TK_INLINE bool may_have_bad_lengths(const AttentionProblem& p) {
  return p.q_used || p.k_used || (p.q_starts && (p.mask || p.scores.bias));
}

// The first column of the sequence's row of the table that holds a page out of range, or -1. It
// looks at every `step`th of the pages of `rows`, from number `skip` on.
TK_INLINE int find_bad_page(const AttentionProblem& p, const Sequence& s, Span rows, int skip = 0,
                            int step = 1) {
  if (!p.pages || rows.size() <= 0) return -1;
  const Indices table = p.pages.from(s.k.item * p.pages_row);
  const int last = int(rows.end - 1) / p.page_size;
  for (int column = int(rows.begin) / p.page_size + skip; column <= last; column += step) {
    if (table[column] < 0 || table[column] >= p.page_count) return column;
  }
  return -1;
}

// Whether entry `i` of `cu_seqlens_q` or `cu_seqlens_k` is out of order or range.
TK_INLINE bool is_bad_start(const AttentionProblem& p, int i) {
  auto is_bad = [&](const Indices& starts, int64_t most) TK_INLINE_LAMBDA {
    return starts[i] < (i > 0 ? starts[i - 1] : 0) || starts[i] > most;
  };
  return is_bad(p.q_starts, p.q_rows) ||
         (p.k_starts && is_bad(p.k_starts, p.pages ? INT64_MAX : p.k_rows));
}

}  // namespace torchkeel
